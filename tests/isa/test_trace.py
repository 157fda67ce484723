import contextlib
import io
import json
import zipfile

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.traces import OUTPUTS, rewrite, small_trace

from pumice.errors import TraceError
from pumice.isa import trace as limits
from pumice.isa.trace import Checks
from pumice.isa.trace_reader import load_trace
from pumice.isa.trace_writer import save_trace

quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)


@pytest.fixture
def path(tmp_path):
    save_trace(small_trace(), tmp_path / "case.npz")
    return tmp_path / "case.npz"


@pytest.mark.parametrize("abi", ["rknpu", "rocket"])
def test_a_saved_trace_loads_unchanged(abi, tmp_path):
    saved = small_trace(abi)
    halves = np.array([1.5, -3e30], ml_dtypes.bfloat16)
    saved.checks.append(Checks(np.array([OUTPUTS, OUTPUTS + 2]), np.zeros(2), halves, 0, 0.5))
    save_trace(saved, tmp_path / "näme without suffix")
    loaded = load_trace(tmp_path / "näme without suffix")
    assert (loaded.regions, loaded.about, loaded.abi) == (saved.regions, saved.about, abi)
    np.testing.assert_equal(vars(loaded.submits[0]), vars(saved.submits[0]))
    for ours, theirs in zip(loaded.checks, saved.checks, strict=True):
        assert ours.expected.dtype == theirs.expected.dtype
        np.testing.assert_equal(vars(ours), vars(theirs))


def test_the_first_checks_are_where_other_readers_look(path):
    with np.load(path, allow_pickle=False) as file:
        meta = json.loads(file["meta"].tobytes())
        assert (meta["format_version"], meta["dtype"]) == (1, "int32")
        assert file["expected"].dtype == np.int32 and file["check_iova"].size == 256


def test_a_file_without_a_version_is_version_one(path):
    rewrite(path, lambda meta, _: (meta.pop("format_version"), meta.pop("more_checks")))
    assert len(load_trace(path).checks) == 1


def test_a_failed_save_keeps_the_old_file(path):
    before = path.read_bytes()
    broken = small_trace()
    broken.regions.pop()
    with pytest.raises(TraceError, match=r"case\.npz: a check lies outside"):
        save_trace(broken, path)
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == before


def first_task(meta):
    return meta["submits"][0]["jobs"][0]["tasks"][0]


DAMAGE = {
    "version 2, .* upgrade pumice": lambda meta, _: meta.update(format_version=2),
    "lacks 'regions'": lambda meta, _: meta.pop("regions"),
    "bytes of regions": lambda meta, _: meta["regions"].append([1 << 30, 3 << 30]),
    "32-bit address space": lambda meta, _: meta["regions"].append([2**32 - 16, 32]),
    "don't overlap": lambda meta, _: meta["regions"].append([OUTPUTS + 16, 16]),
    "items in meta.regions": lambda meta, _: meta.update(regions=[[0, 1]] * 20000),
    "submits must be a list": lambda meta, _: meta.update(submits=[]),
    "abi must be one of": lambda meta, _: meta["submits"][0].update(abi="rknn"),
    "amount must be an integer from 1": lambda meta, _: first_task(meta).update(amount=10**9),
    "regcmd must be an integer": lambda meta, _: first_task(meta).update(regcmd="0x1000"),
    "core must be": lambda meta, _: meta["submits"][0]["jobs"][0].update(core=3),
    "inside the regions": lambda meta, _: meta["submits"][0]["writes"][0].update(iova=16),
    "atol must be a finite": lambda meta, _: meta.update(atol=float("inf")),
    "dtype must be one of": lambda meta, _: meta.update(dtype="object"),
    "'mem0' is missing": lambda _, arrays: arrays.pop("mem0"),
    "elements in array 'mem0'": lambda _, arrays: arrays.update(mem0=np.zeros(1 << 22, "u1")),
    "one-dimensional uint8": lambda _, arrays: arrays.update(mem0=np.array([print], object)),
    "one-dimensional int32": lambda _, arrays: arrays.update(expected=np.zeros(256)),
    "differ in length": lambda _, arrays: arrays.update(expected=arrays["expected"][1:]),
    "follows a submit": lambda _, arrays: arrays["check_submit"].fill(1),
    "lies outside": lambda _, arrays: arrays["check_iova"].fill(OUTPUTS + 0x7FE),
    "damaged": lambda _, arrays: arrays.update(meta=np.frombuffer(b"[" * 10**5, "u1")),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_an_inconsistent_trace_is_refused(path, message):
    rewrite(path, DAMAGE[message])
    with pytest.raises(TraceError, match=message):
        load_trace(path)


@pytest.mark.parametrize("content", [b"", b"<html>", b"PK\x03\x04" + bytes(40)])
def test_another_kind_of_file_is_refused(path, content):
    path.write_bytes(content)
    with pytest.raises(TraceError, match="not a trace"):
        load_trace(path)


def test_a_missing_file_or_a_folder_is_refused(tmp_path):
    with pytest.raises(TraceError, match="No such file"):
        load_trace(tmp_path / "absent.npz")
    with pytest.raises(TraceError, match="not a file"):
        load_trace(tmp_path)


def test_a_zip_bomb_is_refused_unread(path):
    with zipfile.ZipFile(path, "a") as file:
        file.writestr("in_a.npy", b"")
        file.getinfo("in_a.npy").file_size = limits.MOST_DATA_BYTES
    with pytest.raises(TraceError, match=r"too large: .* bytes of arrays"):
        load_trace(path)


def test_a_header_is_not_believed(path):
    header = io.BytesIO()
    claim = {"descr": "|u1", "fortran_order": False, "shape": (1 << 25,)}
    np.lib.format.write_array_header_1_0(header, claim)
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("meta.npy", header.getvalue())
    with pytest.raises(TraceError, match="not as long as its header says"):
        load_trace(path)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("fuzz") / "case.npz"
    save_trace(small_trace(), path)
    rewrite(path, lambda *_: None)
    return path, path.read_bytes()


@quick
@given(st.data())
def test_a_damaged_byte_is_harmless_or_refused(original, data):
    path, content = original
    position = data.draw(st.integers(0, len(content) - 1) | st.integers(-900, -1))
    damaged = bytearray(content)
    damaged[position] ^= data.draw(st.integers(1, 255))
    path.write_bytes(damaged)
    with contextlib.suppress(TraceError):
        np.testing.assert_equal(vars(load_trace(path).submits[0]), vars(small_trace().submits[0]))


def slots(node):
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    return [slot for key in keys for slot in [(node, key), *slots(node[key])]]


@quick
@given(st.data(), st.sampled_from([None, True, -1, 2**70, 0.5, "", "mem0", [], [[]], {}]))
def test_any_value_in_the_metadata_loads_or_is_refused(original, data, value):
    path, content = original
    path.write_bytes(content)

    def change(meta, _):
        places = slots(meta)
        node, key = places[data.draw(st.integers(0, len(places) - 1))]
        node[key] = value

    rewrite(path, change)
    with contextlib.suppress(TraceError):
        assert load_trace(path).abi == "rknpu"

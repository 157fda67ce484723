import json
import warnings

import numpy as np
import pytest
from support.cli import run_pumice
from support.marks import slow

import pumice
from pumice.cli import main
from pumice.compiler.backend import Backend
from pumice.compiler.families import FAMILIES
from pumice.driver.base import Role
from pumice.emulator.machine import Machine
from pumice.isa.geometry import view
from pumice.runtime.opening import open_board, session_on
from pumice.runtime.selftest import record as records
from pumice.runtime.selftest.image_probes import IMAGE_PROBES
from pumice.runtime.selftest.probes import PROBES
from pumice.runtime.selftest.run import error_of, in_order
from pumice.runtime.selftest.sabotage import break_families

ALL_CORES = (0, 1, 2)
A = np.arange(-64, 64, dtype=np.int8).reshape(2, 64)


def selftest(machine, *only):
    """Tests a machine as if it were a board, and returns the stored record."""
    session = session_on(machine, None, None, emulated=False)
    with records.locked(session.identity):
        session.run(records.load(session.identity), only)
    return records.load(session.identity)


def stored(machine):
    return records.load(session_on(machine, None, None, emulated=False).identity)


def target_of(device):
    return device._context.backend.target


def opened(machine, cores=None):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        return open_board(machine, None, cores)


def is_int8(task):
    conv = view(task).conv
    return bool(conv) and conv.precision.name == "INT8"


@pytest.fixture
def small(monkeypatch):
    """Only each family's smallest probe, where a test is about what follows from a verdict."""
    for name, probes in PROBES.items():
        monkeypatch.setitem(PROBES, name, probes[:1])


def test_every_family_has_probes():
    assert set(PROBES) == set(FAMILIES)


@pytest.mark.parametrize(
    ("driver", "shortened"),
    [("rknpu", IMAGE_PROBES), ("rocket", PROBES), slow("rknpu", ()), slow("rocket", ())],
)
def test_a_healthy_board_passes_on_each_core_and_gains_the_opt_in_families(
    driver, shortened, monkeypatch
):
    for name in list(shortened):
        monkeypatch.setitem(PROBES, name, PROBES[name][:1])
    machine = Machine(driver, strict=True)
    steps = selftest(machine).steps
    names = in_order(driver)
    alone = [(s.family, s.cores, s.status) for s in steps if len(s.cores) == 1]
    assert alone == [(name, (core,), "passed") for name in names for core in ALL_CORES]
    risks = [(FAMILIES[name].risky, not FAMILIES[name].sources(driver)) for name in names]
    assert risks == sorted(risks) and names.index("fused.bias") < names.index("elementwise.int8")
    assert all(machine.counters.seconds)
    with open_board(machine, None, None) as npu:
        assert all(map(target_of(npu).allows, names))


@pytest.mark.parametrize("strict", [False, True])
def test_what_a_product_makes_of_nan_and_infinity_is_recorded(strict, small):
    """The strict emulator gives finite junk, as boards are reported to."""
    observed = selftest(Machine(strict=strict), "matmul.float16", "matmul.bfloat16").observed
    assert len(observed) == 6 and "matmul.bfloat16 of -inf" in observed
    assert [np.isfinite(float(value)) for value in observed.values()] == [strict] * 6


@pytest.mark.parametrize(
    "family", ["matmul.int8", slow("matmul.float16.rows"), slow("linked"), slow("reuse")]
)
def test_the_one_broken_family_is_found(family, small):
    machine = Machine()
    break_families(machine, [family])
    record = selftest(machine)
    assert record.target("rknpu", ALL_CORES).failed == {family}
    a, b = np.ones((4, 64), np.float16), np.ones((64, 12480), np.float16)
    with pytest.warns(RuntimeWarning, match=family), open_board(machine, None, None) as npu:
        assert (npu.matmul(a, b) == 64).all()
        assert (npu.stats.submits == npu.stats.tasks) == (family == "linked")


@pytest.mark.parametrize("driver", ["rknpu", "rocket"])
def test_experts_go_to_the_cpu_if_the_npu_misses_a_rewritten_task(driver, small, monkeypatch):
    flush = Backend.flush

    def all_but_commands(backend, span):
        is_command = getattr(span.buffer, "role", None) is Role.COMMANDS
        return [] if is_command else flush(backend, span)

    monkeypatch.setattr(Backend, "flush", all_but_commands)
    machine = Machine(driver, strict=True)
    record = selftest(machine, "matmul.float16", "rewritten")
    assert record.target(driver, ALL_CORES).failed == {"rewritten"}
    probe = PROBES["rewritten"][0]
    (a,) = probe.inputs(np.random.default_rng(1))
    with opened(machine) as npu:
        assert error_of(npu.compile(probe.function)(a), probe.reference(a)) < probe.tolerance
        with pytest.raises(pumice.PlacementError, match="rewritten failed"):
            npu.compile(probe.function, place="npu")(a)


@pytest.mark.parametrize("family", ["matmul.int4.deep", "matmul.int4.panels"])
def test_int4_weights_avoid_their_broken_family(family, small):
    machine = Machine()
    break_families(machine, [family])
    record = selftest(machine, "matmul.int4", "matmul.int4.deep", "matmul.int4.panels")
    assert record.target("rknpu", ALL_CORES).failed == {family}
    a, b = np.ones((128, 1536), np.int8), np.ones((1536, 64), "int4")
    with opened(machine, (0,)) as npu:
        assert (npu.matmul(a, npu.pack(b)) == 1536).all() and npu.stats.npu_macs


@pytest.mark.parametrize("family", ["conv.int8.channels", "conv.int8.fused", "pool.float16"])
def test_images_avoid_their_broken_family(family, small):
    machine = Machine()
    break_families(machine, [family])
    record = selftest(machine, family)
    assert record.target("rknpu", ALL_CORES).failed == {family}
    probe = PROBES[family][0]
    (x,) = probe.inputs(np.random.default_rng(1))
    with opened(machine) as npu:
        assert np.array_equal(
            npu.compile(probe.function, precision="float16")(x), probe.reference(x)
        )


def test_a_comparison_that_cannot_fail_is_caught_by_its_control(monkeypatch):
    lax = PROBES["matmul.int8"][0]._replace(tolerance=1.0)
    monkeypatch.setitem(PROBES, "matmul.int8", (lax,))
    step = selftest(Machine(), "matmul.int8").steps[0]
    assert step.status == "failed" and "control" in step.detail


def test_a_probe_that_does_not_use_its_family_proves_nothing(monkeypatch):
    monkeypatch.setitem(PROBES, "matmul.int8.rows", PROBES["matmul.int8"][:1])
    record = selftest(Machine("rocket"), "matmul.int8.rows")
    assert {step.status for step in record.steps} == {"skipped"}
    assert not record.target("rocket", ALL_CORES).allows("matmul.int8.rows")


def test_one_bad_core_spares_the_others(small):
    machine = Machine()
    session = session_on(machine, None, None, emulated=False)

    def after(step):
        machine.faults.corrupt = is_int8 if step.cores in ((1,), (2,)) else None

    with records.locked(session.identity):
        session.run(records.load(session.identity), ["matmul.int8"], after)
    assert stored(machine).target("rknpu", ALL_CORES).failed == {"matmul.int8"}
    assert stored(machine).target("rknpu", (0, 1)).passed == {"matmul.int8"}


def test_after_a_freeze_the_culprit_is_named_skipped_and_avoided(capsys, small):
    machine = Machine()
    path = session_on(machine, None, None, emulated=True).identity.path
    on_disk = []

    def freeze(task):
        if is_int8(task) and not on_disk:
            on_disk.append(path.read_bytes())
        return False

    machine.faults.corrupt = freeze
    session = session_on(machine, None, None, emulated=True)
    with records.locked(session.identity):
        session.run(records.load(session.identity), ["matmul.int8"])
    path.write_bytes(on_disk[0])  # the disk as a power cut during that task leaves it

    with pumice.open("emulator+selftest") as npu:
        assert target_of(npu).failed == {"matmul.int8"}
    assert main(["selftest", "--device", "emulator", "--family", "matmul.int4"]) == 1
    assert "Skipping matmul.int8, which hung on core 0" in capsys.readouterr().err
    assert main(["selftest", "--device", "emulator", "--family", "matmul.int8"]) == 0


@pytest.mark.parametrize("driver", ["rknpu", "rocket"])
def test_a_wedged_board_stops_the_test_and_blames_one_family(driver, small):
    machine = Machine(driver)

    def wedge(task):
        machine.faults.wedged = machine.faults.wedged or is_int8(task)
        return False

    machine.faults.corrupt = wedge
    with pytest.raises(pumice.DeviceError, match=r"matmul\.int8.*off and on"):
        selftest(machine)
    with pytest.raises(pumice.DeviceError, match="known job"):
        opened(machine)

    rebooted = Machine(driver)
    with pytest.warns(RuntimeWarning, match="matmul.int8"):
        open_board(rebooted, None, None).close()
    assert selftest(rebooted).target(driver, ALL_CORES).failed == {"matmul.int8"}


def test_a_timeout_that_the_board_survives_costs_one_family(small):
    machine = Machine()
    session = session_on(machine, None, None, emulated=False)

    def after(step):
        machine.faults.timeouts = int(step[:2] == ("matmul.float16", ALL_CORES))

    with records.locked(session.identity):
        record = records.load(session.identity)
        session.run(record, ["matmul.float16", "matmul.int8", "matmul.int4"], after)
    assert set(record.hung()) == {"matmul.int8"}
    assert "matmul.int4" in record.target("rknpu", ALL_CORES).passed


def test_the_canary_runs_once_and_a_known_job_every_time():
    machine = Machine()
    with open_board(machine, None, None) as npu:
        assert npu.stats == pumice.Stats(0, 0, 0, 0, 0, 0)
    first = machine.counters.submits
    assert [s.family for s in stored(machine).steps] == ["matmul.float16", "matmul.int8", "linked"]
    open_board(machine, None, None).close()
    assert 0 < machine.counters.submits - first < first / 2
    machine.faults.corrupt = lambda task: True
    with pytest.raises(pumice.DeviceError, match="known job"):
        open_board(machine, None, None)


def test_the_canary_keeps_a_broken_family_from_the_first_user():
    machine = Machine()
    break_families(machine, ["matmul.int8"])
    with opened(machine) as npu:
        assert np.array_equal(npu.matmul(A, A.T), A.astype(int) @ A.T)
        assert npu.stats.npu_macs


def test_a_board_opens_where_nothing_can_be_stored(state_home, monkeypatch):
    (state_home / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(state_home / "file"))
    with open_board(Machine(), None, None) as npu:
        assert npu.matmul(A, A.T).shape == (2, 2)


def test_results_stay_with_their_board_driver_and_version():
    other_board = Machine()
    other_board.files["/proc/device-tree/serial-number"] = b"c3d9b8674f4b94f6\0"
    machines = [Machine(), other_board, Machine("rocket"), Machine(version=(0, 9, 6))]
    paths = {session_on(m, None, None, emulated=False).identity.path for m in machines}
    assert len(paths) == len(machines)

    assert main(["selftest", "--device=emulator", "--break=matmul.int8", "--family=matmul.int8"])
    with open_board(Machine(), None, None) as board, pumice.open("emulator") as plain:
        assert not target_of(board).failed and not target_of(plain).failed
    with pytest.raises(pumice.DeviceError, match="no stored result"):
        pumice.open("emulator:rocket+selftest")


DAMAGE = [
    lambda text: text[: len(text) // 2],
    lambda text: "",
    lambda text: "[]",
    lambda text: "[" * 100_000,
    lambda text: text + " " * (1 << 20),
    lambda text: text.replace("passed", "fine"),
    lambda text: text.replace('"steps"', '"stops"'),
    lambda text: text.replace('"fits": {}', '"fits": {"1000": {"core_rate": 0}}'),
    lambda text: text.replace("0.9.8", "0.9.7"),
]


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_result_is_refused_and_kept(damage, capsys):
    command = ["selftest", "--device", "emulator", "--family", "reuse"]
    path = session_on(Machine(), None, None, emulated=True).identity.path
    assert main(command) == 0
    damaged = damage(path.read_text())
    path.write_text(damaged)
    with pytest.raises(pumice.DeviceError, match=r"damaged.*pumice selftest"):
        pumice.open("emulator+selftest")
    assert main(command) == 0
    assert "damaged-1" in capsys.readouterr().err
    assert path.with_suffix(".damaged-1").read_text() == damaged


def test_format_1_stays_readable_and_a_later_one_is_left_alone():
    identity = stored(Machine()).identity
    step = {"family": "matmul.int4", "cores": [0], "status": "hung", "detail": ""}
    gone = step | {"family": "a family of another release"}
    fits = {"1000": {"submit_us": 130, "a parameter of another release": 1}}
    data = {"format": 1, "identity": identity._asdict(), "steps": [step, gone], "fits": fits}
    identity.path.parent.mkdir()
    identity.path.write_text(json.dumps(data | {"broken": []}))
    with opened(Machine()) as npu:
        assert not target_of(npu).allows("matmul.int4")
        assert target_of(npu).profile.submit_us == 130
    identity.path.write_text('{"format": 2}')
    with pytest.raises(pumice.DeviceError, match="newer pumice"):
        opened(Machine())


def test_the_command_writes_a_report_and_refuses_bad_input(tmp_path, capsys):
    report = tmp_path / "report.json"
    base = ("selftest", "--device", "emulator:rocket")
    result = run_pumice(*base, "--family", "matmul.int8", "--report", report, "--json")
    facts = json.loads(report.read_text())
    assert result.returncode == 0 and json.loads(result.stdout) == facts | {"report": str(report)}
    assert facts["families"]["matmul.int8"] == "passed" and facts["families"]["reuse"] == "untested"
    assert facts["identity"]["emulated"] and facts["doctor"]
    for option, value, cause in (
        ("--family", "linked", "choose from matmul.float16"),
        ("--report", str(tmp_path / "no" / "such"), "such"),
        ("--device", "cpu", "for the NPU"),
    ):
        assert main([*base, option, value]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert cause in line


def test_the_command_says_what_to_do_where_nothing_can_be_stored(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file"))
    assert main(["selftest", "--device", "emulator"]) == 1
    assert "set XDG_STATE_HOME" in capsys.readouterr().err

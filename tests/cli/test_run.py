"""`pumice run`: other programs, and pumice's own board path, against the emulated device."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.cli import COMMAND, assert_refused, environment, run_pumice

from pumice.cli import main
from pumice.isa.trace_reader import load_trace

TESTS = Path(__file__).parents[1]

# A bare client of the real system calls, which makes one product.
BARE = f"""
import sys, types
sys.path.insert(0, {str(TESTS)!r})
from pumice.driver import discovery, linux
from support.ioctls import connect
from support.products import Product
system = linux.LinuxSystem()
node = discovery.find_node(system)
settings = types.SimpleNamespace(driver=node.driver)
user = connect(types.SimpleNamespace(open=system.open, npu_node=node.path, settings=settings))
"""

MATMUL = """
import sys, numpy as np, pumice
a, b = np.random.default_rng(0).integers(-128, 128, (2, 200, 200), np.int8)
with pumice.open(sys.argv[1]) as npu:
    assert (npu.matmul(a, b) == a.astype(np.int32) @ b).all()
    print(npu.stats.tasks)
"""


def python(program, *arguments):
    return ["--", sys.executable, "-c", program, *arguments]


@pytest.fixture
def run(capfd, monkeypatch):
    """Runs the command in this process, which spares each test an interpreter's start."""
    monkeypatch.setenv("PYTHONPATH", environment()["PYTHONPATH"])

    def run(*words):
        status = main(["run", *map(str, words)])
        return subprocess.CompletedProcess(words, status, *capfd.readouterr())

    return run


def report(result):
    assert result.returncode == 0, result.stdout + result.stderr
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler")
@pytest.mark.parametrize("flags", [[], ["-D_FILE_OFFSET_BITS=64"]])
def test_a_c_program_reaches_the_device_by_every_call(run, tmp_path, flags):
    program = tmp_path / "calls"
    fortified = ["-O1", "-U_FORTIFY_SOURCE", "-D_FORTIFY_SOURCE=2", "-pthread", *flags]
    subprocess.run(["cc", *fortified, TESTS / "cli/programs/calls.c", "-o", program], check=True)
    assert run("--", program).stdout == "all calls work\n"
    assert subprocess.run([program], capture_output=True).returncode == 1


def test_pythons_own_modules_reach_the_device(run):
    program = """
import fcntl, glob, mmap, os, stat, struct
(path,) = glob.glob("/dev/accel/accel*")
with open(path, "r+b") as file:
    assert stat.S_ISCHR(os.fstat(file.fileno()).st_mode)
    create = fcntl.ioctl(file, 0xC0186440, struct.pack("IIQQ", 4096, 0, 0, 0))
    mapping = mmap.mmap(file.fileno(), 4096, offset=struct.unpack("IIQQ", create)[3])
mapping[:2] = b"ok"
print(mapping[:2].decode(), open("/sys/module/rocket/parameters/rocket_batch_submit").read())
"""
    result = run("--driver", "rocket-patched", *python(program))
    assert result.stdout.split() == ["ok", "1"], result.stderr


def test_functions_from_a_handle_on_the_c_library_reach_the_device(run):
    program = """
import ctypes, mmap, os, struct, sys
libc = ctypes.CDLL(sys.argv[1])
libc.mmap.restype = ctypes.c_ssize_t
device = libc.open(b"/dev/accel/accel0", os.O_RDWR)
create = ctypes.create_string_buffer(struct.pack("IIQQ", 4096, 0, 0, 0))
assert libc.ioctl(device, ctypes.c_ulong(0xC0186440), create) == 0
offset = struct.unpack_from("IIQQ", create)[3]
address = libc.mmap(None, 4096, 3, mmap.MAP_SHARED, device, ctypes.c_int64(offset))
ctypes.memmove(address, b"ok", 2)
print(mmap.mmap(device, 4096, offset=offset)[:2].decode(), libc.strlen(b"other"))
"""
    path = re.search(r"/\S+/libc\.so\.6", Path("/proc/self/maps").read_text())[0]
    for name in ("libc.so.6", path):
        result = run("--driver", "rocket", *python(program, name))
        assert result.stdout.split() == ["ok", "5"], result.stderr


@pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler")
def test_a_program_still_finds_libraries_on_its_own_run_path(run, tmp_path):
    def build(source, *options):
        subprocess.run(["cc", "-xc", "-", *options], input=source, text=True, check=True)

    build("int seven = 7;", "-shared", "-fPIC", "-o", tmp_path / "libseven.so")
    source = '#include <dlfcn.h>\nint main() { return dlopen("libseven.so", RTLD_NOW) ? 7 : 1; }'
    build(source, f"-Wl,--enable-new-dtags,-rpath,{tmp_path}", "-ldl", "-o", tmp_path / "main")
    assert run("--", tmp_path / "main").returncode == 7


@pytest.mark.parametrize("driver", ["rknpu", "rocket"])
def test_pumice_itself_multiplies_through_the_real_device_port(run, driver):
    result = run("--driver", driver, "--strict", "--json", *python(MATMUL, driver))
    counted = report(result)
    assert counted["tasks"] >= int(result.stdout.split()[0]) > 0
    assert counted["macs"] >= 200**3 and counted["warnings"] == []


def test_a_failed_job_gives_the_kernels_errno_and_a_warning(run):
    program = """
job = Product(user, 2, linked=False)
try:
    job.run()
except OSError as error:
    sys.exit(error.errno)
"""
    result = run(*python(BARE + program))
    assert (
        result.returncode == 110
        and "pumice: warning: core 0, task 0: missing-link" in result.stderr
    )


@pytest.mark.parametrize("driver", ["rknpu", "rocket"])
def test_on_a_board_it_forwards_and_records(run, tmp_path, driver):
    """An emulated run around it plays the board, and records as well."""
    outer, inner = tmp_path / "outer.npz", tmp_path / "inner.npz"
    program = python(BARE + "assert Product(user, 2).run()")
    forwarding = [*COMMAND, "run", "--device", driver, "--record", inner, *program]
    result = run("--driver", driver, "--strict", "--record", outer, "--json", "--", *forwarding)
    assert (report(result)["tasks"], report(result)["warnings"]) == (2, [])
    first, second = load_trace(outer), load_trace(inner)
    assert first.submits[0].jobs == second.submits[0].jobs and first.abi == driver
    assert second.checks[0].expected.any()
    assert (first.checks[0].expected == second.checks[0].expected).all()


def test_the_status_and_the_streams_are_the_commands():
    result = run_pumice("run", "sh", "-c", "cat; echo to-stderr >&2; exit 7", stdin="é\n")
    assert (result.returncode, result.stdout, result.stderr) == (7, "é\n", "to-stderr\n")


def test_a_killed_command_gives_128_plus_the_signal(run):
    assert run("--", "sh", "-c", "exec 3<>/dev/dri/card1; kill -KILL $$").returncode == 137


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_signals_reach_the_command_and_nothing_is_left_behind(number):
    script = "trap 'exit 9' TERM INT; echo $PUMICE_SHIM; read line"
    with subprocess.Popen(
        [*COMMAND, "run", "--", "sh", "-c", script],
        env=environment(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),
    ) as process:
        folder = Path(process.stdout.readline().partition("/pumice-root")[0])
        assert folder.stat().st_mode & 0o777 == 0o700
        process.send_signal(number)
        assert process.wait(30) == 9
    assert not folder.exists()


def test_an_awkward_temporary_folder_does_no_harm(run, tmp_path, monkeypatch):
    (folder := tmp_path / "a b:c").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    assert run("--", "test", "-c", "/dev/dri/card1").returncode == 0


def test_files_and_their_buffers_are_freed(run):
    before = len(os.listdir("/proc/self/fd"))
    assert run(*python(BARE + "[user.create(1) for _ in range(30)]")).returncode == 0
    assert len(os.listdir("/proc/self/fd")) < before + 30


def test_bad_input_is_refused(run, tmp_path):
    missing = run("--", tmp_path / "missing")
    assert_refused(missing, "missing")
    assert (missing.returncode, run("--", tmp_path).returncode) == (127, 126)
    assert_refused(run("--driver", "npu", "--", "true"), "rocket-patched")
    assert_refused(run("--device", "cpu", "--", "true"), "emulator")
    assert_refused(run("--device", "emulator:rknpu", "--driver", "rocket", "true"), "disagree")
    assert_refused(run("--device", "rocket", "--strict", "--", "true"), "--strict")
    assert_refused(run("--record", tmp_path / "no/trace.npz", "--", "true"), "can't record")
    assert_refused(run("--record", tmp_path / "trace.npz", "--", "true"), "nothing was submitted")
    assert_refused(run(), "COMMAND")

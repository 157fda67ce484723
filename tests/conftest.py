import gc
import os
import subprocess
import tempfile
from collections import Counter
from contextlib import ExitStack
from functools import cache

import pytest
from support import daemons

import pumice

os.environ.pop("PUMICE_DEVICE", None)


def pytest_configure(config):
    """No test, fixture or child process meets the user's own cache of packed weights."""
    if hasattr(config, "workerinput"):  # xdist's workers inherit the variables
        return
    # The Hub's client would follow the move, and find no models.
    usual = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    os.environ.setdefault("HF_HOME", os.path.join(usual, "huggingface"))
    home = tempfile.TemporaryDirectory(prefix="pumice-tests-", ignore_cleanup_errors=True)
    config.add_cleanup(home.cleanup)
    os.environ["XDG_CACHE_HOME"] = home.name
    os.environ["PUMICE_SOCKET"] = os.path.join(home.name, "no-daemon")  # nor their daemon
    os.environ.pop("PUMICE_CACHE_GB", None)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """PyTorch and the tests bring a million lasting objects, which the collector needn't visit."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True)
def state_home(tmp_path_factory, monkeypatch):
    """No test reads or changes the user's own self-test results."""
    home = tmp_path_factory.mktemp("state")
    monkeypatch.setenv("XDG_STATE_HOME", str(home))
    return home


@pytest.fixture
def run(capsys):
    """Like `run_pumice`, but within this process, which is quicker."""
    from pumice import cli  # the tests on ARM have no Typer

    def run(*arguments):
        capsys.readouterr()
        status = cli.main([*map(str, arguments)])
        return subprocess.CompletedProcess(arguments, status, *capsys.readouterr())

    return run


def pytest_collection_modifyitems(items):
    """Of the tests that take a device, only some can have it from a daemon."""

    def can_run(item):
        given = item.callspec.params if hasattr(item, "callspec") else {}
        if not any(str(given.get(name)).startswith("daemon/") for name in ("npu", "device")):
            return True
        in_suite = item.path.relative_to(daemons.TESTS).as_posix() in daemons.DEVICE_SUITE
        return in_suite and not daemons.obstacle(item.function)

    items[:] = filter(can_run, items)
    # A daemon runs the same compiler, so a sample of each test's cases checks the way there.
    # The test of every op's record keeps them all, since each op has settings of its own to send.
    cases = Counter()
    for item in items:
        if "daemon/" in item.name and not item.get_closest_marker("slow"):
            cases[item.function] += 1
            if cases[item.function] % 5 != 1 and item.path.name != "test_records.py":
                item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def strict_daemon():
    """Gives a daemon for a device and a setup, and starts each only once."""
    with ExitStack() as started:
        yield cache(
            lambda device, setup="": started.enter_context(
                daemons.Daemon("--strict", device=device, setup=setup)
            )
        )


def _opened(request):
    through_daemon, _, name = request.param.rpartition("/")
    if not through_daemon:
        return pumice.open(name, strict=True)
    setup = [daemons.ALL_FAMILIES] if "full" in request.fixturenames else []
    return request.getfixturevalue("strict_daemon")(name, *setup).open(strict=True)


_NPUS = ["emulator", "emulator:rocket", "daemon/emulator"]
_NPUS += [pytest.param("daemon/emulator:rocket", marks=pytest.mark.slow)]


@pytest.fixture(params=_NPUS)
def npu(request):
    """A strict emulator, under each kernel driver, and through a daemon."""
    with _opened(request) as device:
        yield device


@pytest.fixture(params=[*_NPUS, "cpu", pytest.param("daemon/cpu", marks=pytest.mark.slow)])
def device(request):
    with _opened(request) as device:
        yield device


@pytest.fixture
def one_torch_thread():
    """On a busy machine, PyTorch's spinning threads make tiny models many times slower."""
    torch = pytest.importorskip("torch")
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)

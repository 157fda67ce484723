import pytest
from support.daemons import Daemon
from support.processes import wait_until


@pytest.fixture(scope="package")
def running():
    with Daemon("--client-memory", "256M") as started:
        yield started


@pytest.fixture
def daemon(running):
    """A fast emulator's, with no client before the test and nothing left after it."""
    idle = running.status()["device"]["bytes_allocated"]
    yield running
    wait_until(lambda: not running.status()["clients"])
    assert running.status()["device"]["bytes_allocated"] == idle


@pytest.fixture
def shared(daemon):
    with daemon.open() as device:
        yield device

import os
import tempfile

import pytest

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
    os.environ.pop("PUMICE_CACHE_GB", None)


@pytest.fixture(autouse=True)
def state_home(tmp_path_factory, monkeypatch):
    """No test reads or changes the user's own self-test results."""
    home = tmp_path_factory.mktemp("state")
    monkeypatch.setenv("XDG_STATE_HOME", str(home))
    return home


@pytest.fixture(params=["emulator", "emulator:rocket"])
def npu(request):
    """A strict emulator, under each kernel driver."""
    with pumice.open(request.param, strict=True) as device:
        yield device


@pytest.fixture(params=["emulator", "emulator:rocket", "cpu"])
def device(request):
    with pumice.open(request.param, strict=True) as device:
        yield device


@pytest.fixture
def one_torch_thread():
    """On a busy machine, PyTorch's spinning threads make tiny models many times slower."""
    torch = pytest.importorskip("torch")
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)

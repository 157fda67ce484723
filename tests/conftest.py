import os

import pytest

import pumice

os.environ.pop("PUMICE_DEVICE", None)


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

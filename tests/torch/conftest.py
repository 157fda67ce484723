import pytest

import pumice


@pytest.fixture
def emulator():
    """The default emulator, which replays a known job without Python."""
    with pumice.open("emulator") as device:
        yield device


@pytest.fixture
def fused_loss(monkeypatch):
    """Tiny models take the way of large ones."""
    monkeypatch.setattr("pumice.torch.head._LEAST_BYTES", 0)
    monkeypatch.setattr("pumice.torch.kernels.cross_entropy.CHUNK", 256)

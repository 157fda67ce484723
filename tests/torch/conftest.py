import pytest

import pumice


@pytest.fixture
def emulator():
    """The default emulator, which replays a known job without Python."""
    with pumice.open("emulator") as device:
        yield device

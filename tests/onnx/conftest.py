import pytest

import pumice


@pytest.fixture(scope="module")
def cpu():
    with pumice.open("cpu") as device:
        yield device

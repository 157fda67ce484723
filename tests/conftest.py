import os

import pytest

import pumice

os.environ.pop("PUMICE_DEVICE", None)


@pytest.fixture(params=["emulator", "emulator:rocket"])
def npu(request):
    """A strict emulator, under each kernel driver."""
    with pumice.open(request.param, strict=True) as device:
        yield device


@pytest.fixture(params=["emulator", "emulator:rocket", "cpu"])
def device(request):
    with pumice.open(request.param, strict=True) as device:
        yield device

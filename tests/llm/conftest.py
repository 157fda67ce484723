import shutil

import pytest
from support.models import EMULATORS, save_tiny_model

import pumice


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A tiny Llama that no test changes."""
    return save_tiny_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def folder(tiny, tmp_path):
    """A copy to change."""
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture(params=EMULATORS)
def npu(request):
    with pumice.open(request.param, strict=True) as device:
        yield device

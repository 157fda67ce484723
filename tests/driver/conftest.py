import pytest


@pytest.fixture(params=["rknpu", "rocket"])
def name(request):
    """Runs a test under each kernel driver."""
    return request.param

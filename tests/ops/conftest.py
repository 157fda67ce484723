import pytest
from support.chains import enable


@pytest.fixture
def full(npu, request):
    """A strict emulator under each driver, with the opt-in families too."""
    started_so = request.node.callspec.params["npu"].startswith("daemon/")
    return npu if started_so else enable(npu)


@pytest.fixture
def within(request):
    """Checks an error against its limit, and puts it in the report, where -rP shows it."""

    def check(error, limit):
        print(f"{request.node.name}: {error:.3g} (limit {limit:g})")
        assert error <= limit

    return check

import pytest

from pumice.host import library, threads


@pytest.fixture(params=sorted({library.INSTRUCTION_SET, "portable"}))
def instruction_set(request, monkeypatch):
    """Runs a test on the best build of the kernels and on the portable one."""
    monkeypatch.setattr(library, "INSTRUCTION_SET", request.param)


@pytest.fixture
def on_any_threads():
    """Calls a function with pools of several sizes, and checks that its result keeps its bits."""

    def check(compute):
        results = set()
        for count in (1, 2, 5):
            threads.set_count(count)
            results.add(compute().tobytes())
        assert len(results) == 1

    yield check
    threads.set_count(None)

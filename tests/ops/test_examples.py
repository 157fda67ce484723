import re
import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("device", ["emulator", "emulator:rocket"])
@pytest.mark.parametrize(("name", "limit"), [("matmul", 0), ("ffn", 2e-3), ("attention", 2e-3)])
def test_an_example_runs(monkeypatch, capsys, device, name, limit):
    monkeypatch.setenv("PUMICE_DEVICE", device)
    runpy.run_path(str(EXAMPLES / f"{name}.py"))
    assert max(map(float, re.findall(r"largest error: (.*)", capsys.readouterr().out))) <= limit

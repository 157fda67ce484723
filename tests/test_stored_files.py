"""Files that an earlier release stored still open. Never regenerate those in stored/."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from support.cli import run_pumice

import pumice

V1 = Path(__file__).parent / "stored" / "v1"


def test_version_1_traces_replay():
    result = run_pumice("replay", V1 / "rknpu.npz", V1 / "rocket.npz")
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, "2 of 2 cases pass")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_version_1_self_test_result_still_steers_the_compiler(state_home):
    """In it matmul.int8 is broken, and has failed."""
    shutil.copytree(V1 / "state", state_home, dirs_exist_ok=True)
    a = np.ones((4, 32), np.int8)
    with pumice.open("emulator+selftest") as npu:
        product = npu.compile(pumice.ops.matmul, place="npu")
        assert "evidence for matmul.int8.rows" in product.explain(a, a.T)
        assert (product(a, a.T) == 32).all()

"""Files that an earlier release stored still open. Never regenerate those in stored/."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from support.models import relative_error

import pumice

V1 = Path(__file__).parent / "stored" / "v1"


def test_version_1_traces_replay(run):
    result = run("replay", V1 / "rknpu.npz", V1 / "rocket.npz")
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


def test_a_version_1_model_pack_answers_as_transformers_did(device):
    """A random Qwen2 as w8a8. The ids and logits are transformers', from its folder."""
    expected = np.load(V1 / "pack_results.npz")
    with pumice.llm.load(V1 / "model.pumice", device=device) as model:
        ids = model.encode_chat([{"role": "user", "content": "the capital of the island"}])
        assert ids == expected["ids"].tolist()
        assert relative_error(model.logits(ids)[-4:], expected["logits"]) < 0.05
        assert relative_error(model.logits(ids)[-5:-1], expected["logits"]) > 0.5


def test_version_1_weights_give_their_products(device):
    """Each is 40 x 35. The products are NumPy's, in float64, with the matrices before packing."""
    expected, weights = (
        np.load(V1 / "pack_results.npz"),
        pumice.load_weights(V1 / "weights.pumice", device),
    )
    assert list(weights) == ["int8", "int4", "float16", "bfloat16", "float32", "f16", "w8a8"]
    for name, weight in weights.items():
        tolerance = {"float32": 1e-3, "w8a8": 0.02}.get(name, 1e-6)
        product = device.matmul(expected["a"].astype(weight.dtype), weight)
        assert relative_error(product, expected[name]) < tolerance, name

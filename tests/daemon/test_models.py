"""Models, eager ops and PyTorch through the daemon give what they give without it."""

import numpy as np
import pytest
from support import models, torch_models
from support.numbers import random

import pumice
from pumice import ops
from pumice.llm import load

pytestmark = pytest.mark.usefixtures("one_torch_thread")

IDS = models.random_ids(270)


def save_hybrid(folder):
    torch_models.hybrid().save_pretrained(folder)
    models.save_tokenizer(folder)
    return folder


def answers(model):
    """Over a page's edge, and then from an earlier point, which needs a rollback."""
    prompts = (IDS[:253], IDS[:100] + IDS[200:210], IDS[:100] + IDS[220:230])
    tokens = [model.generate(ids, 6, temperature=0, ignore_eos=True) for ids in prompts]
    return [[token.id for token in each] for each in tokens], model.logits(IDS[:20])


@pytest.mark.parametrize("kind", ["llama", "qwen3", "qwen3_5"])
def test_a_model_gives_the_same_bits_in_one_round_trip_a_token(daemon, shared, kind, tmp_path):
    folder = save_hybrid(tmp_path) if kind == "qwen3_5" else models.save_tiny_model(tmp_path, kind)
    with load(folder, device="emulator") as own:
        tokens, logits = answers(own)
    model = load(folder, device=shared)
    got = answers(model)
    assert got[0] == tokens and np.array_equal(got[1], logits)

    tokens = model.generate(IDS[:30], ignore_eos=True, draft=None)
    next(tokens), next(tokens)
    before = daemon.status()["clients"][0]["requests"]
    for _ in range(10):
        next(tokens)
    assert daemon.status()["clients"][0]["requests"] == before + 10

    resident = daemon.status()["weights"]["bytes"]
    with daemon.open() as other:
        assert np.array_equal(load(folder, device=other).logits(IDS[:20]), logits)
        assert daemon.status()["weights"]["bytes"] == resident


def test_a_training_step(shared):
    results = []
    with pumice.open("emulator") as own:
        for device in (own, shared):
            model, ids = (
                pumice.torch.offload(torch_models.llama(), device),
                torch_models.tokens(2, 9),
            )
            for _ in range(2):
                model(ids, labels=ids).loss.backward()
                for parameter in model.parameters():
                    parameter.data -= 0.1 * parameter.grad
            results.append([parameter.detach().numpy() for parameter in model.parameters()])
        assert shared.stats.npu_macs == own.stats.npu_macs > 0
    assert all(map(np.array_equal, *results))


def test_views_take_whatever_numpy_takes(shared):
    def views(x):
        return x.transpose(range(3)), x.transpose(np.array([2, 0, 1])), x[None, np.int8(1), :True]

    x = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    assert all(map(np.array_equal, shared.compile(views)(x), views(x)))


DEFAULT = """
import numpy as np, pumice
x = np.full((2, 32), 3, np.float32)
print(pumice.matmul(x, x.T).sum(), pumice.ops.softmax(x).sum(), flush=True)
input()
"""


def test_the_scales_of_an_int8_attention_cross_the_socket(shared):
    def attend(q, k, v):
        return ops.attention(q, k, v, bound=4, q_scale=0.01, k_scale=0.02, v_scale=0.04)

    operands = [random((20, 2, 32), np.int8, seed) for seed in range(3)]
    with pumice.open("emulator") as own:
        expected = own.compile(attend, "cpu")(*operands)
    assert np.array_equal(shared.compile(attend, "cpu")(*operands), expected)


def test_the_default_device(daemon):
    with daemon.client(DEFAULT) as client:
        assert client.stdout.readline().split() == ["1152.0", "2.0"]
        assert daemon.status()["clients"][0]["programs"] == 2
        client.communicate("\n")

"""A random Qwen3.5 hybrid's gradients, against float32 and float64, and where their error is from.

Two things hide a small fault: the rounding of operands to fp16, and the noise of transformers' own
chunked DeltaNet. So the sharpest check does without both.
"""

import statistics
from unittest import mock

import pytest
import torch
from support.marks import slow
from support.torch_models import error, gradient_errors, hybrid, tokens, twins
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map
from transformers.models.qwen3_5 import modeling_qwen3_5

from pumice.torch import offload, report
from pumice.torch.engine import Engine
from pumice.torch.kernels import rowwise
from pumice.torch.linear import side_by_side

pytestmark = pytest.mark.usefixtures("one_torch_thread", "fused_loss")

DECAY = ("A_log", "dt_bias", "in_proj_a.weight")


def hybrid_errors(device, scale=1.0):
    model, reference = twins(hybrid(), device)
    ids = tokens(1, 150)
    losses = [each(ids, labels=ids).loss for each in (model, reference)]
    for loss in losses:
        (loss * scale).backward()
    rows = [row for row in report(model).layers if row.place == "CPU"]
    rows = [row for row in rows if row.kind not in ("Conv1d", "Embedding")]
    assert len(rows) > 20 and all("C kernel" in row.reason for row in rows)
    errors = gradient_errors(model, reference)
    assert len(errors) == len(list(model.parameters()))
    return abs(losses[0].item() - losses[1].item()), max(errors.values())


@pytest.mark.parametrize("scale", [1.0, 1e-8, 1e6])
def test_the_hybrids_loss_and_every_gradient(emulator, scale):
    loss, gradient = hybrid_errors(emulator, scale)
    assert loss <= 5e-5 and gradient <= 2.5e-3
    assert emulator.stats.npu_macs and not emulator.stats.cpu_macs


def test_a_broken_rms_norm_backward_fails_that_check(emulator, monkeypatch):
    right = rowwise.rms_norm_backward

    def broken(d_out, x, weight, gate, eps):
        """Forgets that the root mean square depends on x."""
        d_x, *others = right(d_out, x, weight, gate, eps)
        if gate is None:
            d_x = d_out * weight * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
        return d_x, *others

    monkeypatch.setattr(rowwise, "rms_norm_backward", broken)
    loss, gradient = hybrid_errors(emulator)
    assert loss <= 5e-5 and gradient > 10 * 2.5e-3


class Doubles(TorchFunctionMode):
    """transformers casts to float32 in norms, in DeltaNet and in the loss."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        def widened(value):
            return torch.float64 if value is torch.float32 else value

        args, kwargs = tree_map(widened, (args, kwargs or {}))
        return (torch.Tensor.double if func is torch.Tensor.float else func)(*args, **kwargs)


def step(model, seed):
    """The loss and the gradients."""
    ids = tokens(1, 150, seed=seed)
    loss = model(ids, labels=ids).loss
    loss.backward()
    return loss.item(), {name: p.grad.double() for name, p in model.named_parameters()}


def exact_step(model, seed):
    """In float64 throughout, with DeltaNet a token at a time."""
    by_tokens = modeling_qwen3_5.torch_recurrent_gated_delta_rule
    with Doubles(), mock.patch.object(modeling_qwen3_5, "torch_chunk_gated_delta_rule", by_tokens):
        return step(model.double(), seed)


def halves(x):
    """x as its first 11 bits, which fp16 holds, and the rest."""
    high = (x.contiguous().view(torch.int32) & -(1 << 13)).view(torch.float32)
    return high, x - high


def unrounded_step(model, seed):
    """The device multiplies both halves of each operand, in a product three times as deep."""
    multiply = Engine._multiply

    def in_halves(engine, a, b, packing, out=None):
        (a_high, a_low), (b_high, b_low) = halves(a.detach()), halves(b.detach())
        a, b = torch.cat([a_high, a_low, a_high], -1), torch.cat([b_high, b_high, b_low], -2)
        return multiply(engine, a, b, None, out)

    with mock.patch.object(Engine, "_multiply", in_halves):
        return step(model, seed)


def errors(actual, expected):
    """Of the loss, of the worst decay parameter, and of the worst other one."""
    each = {name: error(actual[1][name], gradient) for name, gradient in expected[1].items()}
    decay = [each.pop(name) for name in list(each) if name.endswith(DECAY)]
    return abs(actual[0] - expected[0]), max(decay), max(each.values())


@pytest.mark.parametrize("remembers", [slow(False), True])
def test_the_operands_rounding_is_the_only_error(emulator, remembers):
    exact = exact_step(hybrid(0, remembers), 0)
    unrounded = unrounded_step(offload(hybrid(0, remembers), emulator), 0)
    assert max(errors(unrounded, exact)) < 1e-4
    assert emulator.stats.npu_macs and not emulator.stats.cpu_macs
    assert max(errors(step(offload(hybrid(0, remembers), emulator), 0), exact)) > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("remembers", [False, True])
def test_twenty_seeds(emulator, remembers):
    """With `-s` it prints each comparison's median and worst errors, and its seeds on target."""
    rows = {}
    for seed in range(20):
        plain, exact = (run(hybrid(seed, remembers), seed) for run in (step, exact_step))
        ours, unrounded = (
            run(offload(hybrid(seed, remembers), emulator), seed) for run in (step, unrounded_step)
        )
        found = {
            "offloaded, against PyTorch": errors(ours, plain),
            "offloaded, against float64": errors(ours, exact),
            "PyTorch, against float64": errors(plain, exact),
            "unrounded, against float64": errors(unrounded, exact),
        }
        for title, values in found.items():
            rows.setdefault(title, []).append(values)
    for title, row in rows.items():
        spreads = (f"{statistics.median(x):.1e}, {max(x):.1e}" for x in zip(*row, strict=True))
        within = sum(max(gradients) <= 2.5e-3 for _, *gradients in row)
        print(f"\n| {title} | {' | '.join(spreads)} | {within} |", end="")
    assert max(loss for loss, *_ in rows["offloaded, against PyTorch"]) <= 5e-5
    assert max(map(max, rows["unrounded, against float64"])) < 1e-4


@pytest.mark.parametrize("is_hooked", [False, True])
def test_thin_layers_share_their_products_unless_one_has_a_hook(emulator, is_hooked):
    layers = torch.nn.ModuleList(torch.nn.Linear(32, width, bias=False) for width in (3, 5))
    model, reference = twins(layers, emulator)
    x = torch.randn(2, 8, 32)
    for each in (model, reference) if is_hooked else ():
        each[1].register_forward_hook(lambda module, inputs, y: -y)
    with mock.patch.object(emulator, "matmul", wraps=emulator.matmul) as matmul:
        results = side_by_side(model, x)
    assert matmul.call_count == 1 + is_hooked
    assert all(error(y, layer(x)) < 2e-3 for y, layer in zip(results, reference, strict=True))
    assert [layer.npu_macs for layer in report(model).layers] == [16 * 32 * 3, 16 * 32 * 5]

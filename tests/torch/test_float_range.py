"""Offloaded layers on values that fp16 alone can't carry, on an emulator that acts as a board."""

import copy

import pytest
import torch

import pumice
import pumice.torch


class Attention(torch.nn.Module):
    def forward(self, q, k, v, mask=None):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)


@pytest.fixture
def board():
    torch.manual_seed(0)
    with pumice.open("emulator", strict=True) as npu:
        yield npu


def results(module, inputs, incoming, **options):
    """The output, and the gradients of the inputs and the parameters."""
    inputs = [x.clone().requires_grad_() for x in inputs]
    output = module(*inputs, **options)
    return [output, *torch.autograd.grad(output, [*inputs, *module.parameters()], incoming)]


def errors(ours, theirs):
    return [((x - y).abs().max() / y.abs().max()).item() for x, y in zip(ours, theirs, strict=True)]


def test_a_linear_layer_takes_features_of_any_size(board):
    layer, units = torch.nn.Linear(40, 24), torch.logspace(-14, 14, 40)
    layer.weight.data /= units
    x, incoming = torch.randn(8, 40) * units, torch.randn(8, 24)
    ours = results(pumice.torch.offload(copy.deepcopy(layer), board), [x], incoming)
    theirs = results(layer, [x], incoming)
    factors = (1, units, 1 / units, 1)
    scaled = ([y * f for y, f in zip(each, factors, strict=True)] for each in (ours, theirs))
    assert max(errors(*scaled)) < 2e-3
    assert board.stats.cpu_macs == 0


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("kind", ["linear", "attention"])
def test_a_bad_gradient_reaches_what_it_does_in_pytorch(board, kind, bad):
    module, shape = (torch.nn.Linear(32, 32), (8, 32)) if kind == "linear" else (Attention(), ())
    shape = shape or (1, 2, 16, 32)
    inputs, incoming = list(torch.randn(1 if kind == "linear" else 3, *shape)), torch.randn(shape)
    incoming.view(-1)[37] = bad
    ours = results(pumice.torch.offload(copy.deepcopy(module), board), inputs, incoming)
    for got, expected in zip(ours[1:], results(module, inputs, incoming)[1:], strict=True):
        good = expected.isfinite()
        assert not good.all() and torch.equal(got.isfinite(), good)
        torch.testing.assert_close(got[good], expected[good], atol=1e-2, rtol=0)


@pytest.mark.parametrize("junk", [1e12, 1e30])
def test_masked_keys_and_values_have_no_effect(board, junk):
    (q, k, v, incoming), mask = torch.randn(4, 1, 2, 40, 32), torch.arange(40).ge(25).expand(40, 40)
    expected = results(Attention(), [q, k, v], incoming, mask=mask)
    k[:, :, :25], v[:, :, :25] = junk * k[:, :, :25], junk
    ours = results(pumice.torch.offload(Attention(), board), [q, k, v], incoming, mask=mask)
    assert max(errors(ours, expected)) < 3e-3


@pytest.mark.parametrize("speed", [0, 0.05])
def test_large_key_biases_cost_no_accuracy(board, speed):
    (q, k, v, incoming), angles = torch.randn(4, 1, 2, 48, 64), speed * torch.arange(48)
    turning = torch.stack([angles.cos(), angles.sin()], dim=1)
    q[..., 30:32] += 30 * turning
    k[..., 30:32] += 300 * turning
    expected = results(Attention(), [x.double() for x in (q, k, v)], incoming.double())
    ours = results(pumice.torch.offload(Attention(), board), [q, k, v], incoming)
    assert errors(ours, expected)[0] < 3e-3
    assert max(errors(ours, expected)) < 2e-2
    rounded = Attention()(q.half().float(), k.half().float(), v)
    assert errors([rounded], expected[:1])[0] > 3e-2

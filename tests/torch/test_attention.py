import pytest
import torch
from support.torch_models import error
from torch import nn

from pumice.torch import attention, offload, report


class Attention(nn.Module):
    def forward(self, *args, **kwargs):
        return nn.functional.scaled_dot_product_attention(*args, **kwargs)


def sparse_mask(*shape):
    mask = torch.rand(shape, generator=torch.Generator().manual_seed(1)) > 0.4
    mask[..., 0, :] = False
    return mask


def compare(device, queries=19, keys=23, kv_heads=4, **options):
    torch.manual_seed(0)
    shapes = [(2, queries, 4, 24), (2, keys, kv_heads, 24), (2, keys, kv_heads, 40)]
    leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]
    q, k, v = (leaf.transpose(1, 2) for leaf in leaves)
    if getattr(options.get("attn_mask"), "requires_grad", False):
        leaves.append(options["attn_mask"])
    results, module = [], offload(Attention(), device)
    for each in (module, Attention()):
        torch.manual_seed(1)
        y = each(q, k, v, **options)
        results.append((y, *torch.autograd.grad(y.sin().sum(), leaves)))
    assert max(error(*pair) for pair in zip(*results, strict=True)) < 2.5e-3
    return report(module).layers[0]


CASES = {
    "cross": {},
    "causal": {"keys": 19, "is_causal": True},
    "causal with more keys": {"is_causal": True},
    "causal with fewer keys": {"keys": 7, "is_causal": True},
    "grouped": {"kv_heads": 2, "enable_gqa": True, "scale": 0.1},
    "mask of each head": {"kv_heads": 2, "enable_gqa": True, "attn_mask": sparse_mask(4, 19, 23)},
    "padding": {"attn_mask": torch.arange(23) < torch.tensor([23, 9]).view(2, 1, 1, 1)},
    "blind query": {"attn_mask": sparse_mask(19, 23)},
    "infinite bias": {"attn_mask": sparse_mask(2, 1, 19, 23).float().log()},
    "learned bias": {"attn_mask": torch.linspace(-9, 9, 1748).view(1, 4, 19, 23).requires_grad_()},
}


@pytest.mark.parametrize("options", CASES.values(), ids=CASES)
def test_matches_pytorch_forward_and_backward(emulator, monkeypatch, options):
    monkeypatch.setattr(attention, "_BLOCK", 12)
    layer = compare(emulator, **options)
    assert emulator.stats.npu_macs >= 3 * layer.npu_macs > 0 == layer.cpu_macs


def test_dropout_drops_what_pytorch_drops(npu):
    assert compare(npu, dropout_p=0.3).npu_macs == 2 * 4 * 19 * 23 * (24 + 40)


def test_a_lone_query_stays_on_the_cpu_and_is_reported(emulator):
    layer = compare(emulator, queries=1)
    assert layer.cpu_macs and not layer.npu_macs and "lone query" in layer.reason

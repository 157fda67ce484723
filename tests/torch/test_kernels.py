"""The kernels' PyTorch side, against PyTorch's and transformers' own arithmetic."""

import copy
import inspect

import pytest
import torch
import transformers
from support import torch_models
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from pumice.host import threads
from pumice.torch.kernels import cross_entropy, rowwise
from pumice.torch.kernels.cross_entropy import head_cross_entropy, head_gradients
from pumice.torch.kernels.delta import causal_conv, delta_rule
from pumice.torch.kernels.modules import patches
from pumice.torch.kernels.rowwise import rms_norm, swiglu

pytestmark = pytest.mark.usefixtures("one_torch_thread")

SIZES = {"vocab_size": 101, "hidden_size": 32, "intermediate_size": 56, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
HYBRID |= {"linear_num_value_heads": 4, "linear_key_head_dim": 24, "linear_value_head_dim": 40}
IDS = torch.randint(101, (2, 77), generator=torch.Generator().manual_seed(0))


def error(result, expected):
    """Across types. NaN counts as infinite, or `max` over several errors would skip it."""
    return torch_models.error(result.double(), expected.double())


def pair(family="qwen3_5_text", **settings):
    """A model, and a copy of it on the kernels."""
    torch.manual_seed(0)
    sizes = SIZES | (HYBRID if family == "qwen3_5_text" else {}) | settings
    config = transformers.AutoConfig.for_model(family, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) - 2 * name.endswith("A_log")
    patched = copy.deepcopy(model)
    for module in patched.modules():
        if forward := patches(module):
            module.forward = forward
    return model, patched


def gradients(model, **inputs):
    model.zero_grad()
    loss = model(IDS, labels=IDS, **inputs).loss
    loss.backward()
    return [loss, *(parameter.grad for parameter in model.parameters())]


def worst(model, patched, **inputs):
    return max(map(error, gradients(patched, **inputs), gradients(model, **inputs)))


def operators(model, **inputs):
    """The names of pumice's operators in the graph of the loss."""
    seen, waiting = set(), [model(IDS, labels=IDS, **inputs).loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) and node not in seen:
            seen.add(node)
            waiting += [source for source, _ in node.next_functions]
    names = ("_Norm", "swiglu", "causal_conv", "delta_rule")
    return {name for name in names if any(name in node.name() for node in seen)}


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_dense_models(family):
    model, patched = pair(family)
    assert operators(patched) == {"_Norm", "swiglu"}
    assert worst(model, patched) < 1e-5


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("masked", [False, True])
def test_the_hybrid(use_cache, masked):
    mask = torch.arange(77) >= torch.tensor([[0], [9]])
    inputs = {"use_cache": use_cache, "attention_mask": mask.long() if masked else None}
    model, patched = pair()
    assert len(operators(patched, **inputs)) == 4
    assert worst(model, patched, **inputs) < 5e-5


def test_a_broken_norm_backward_shows(monkeypatch):
    def without_the_mean(d_out, x, weight, gate, eps):
        _, *rest = right(d_out, x, weight, gate, eps)
        return d_out * weight * (x.square().mean(-1, keepdim=True) + eps).rsqrt(), *rest

    right = rowwise.rms_norm_backward
    monkeypatch.setattr(rowwise, "rms_norm_backward", without_the_mean)
    assert worst(*pair("llama")) > 0.05


def test_the_cache_carries_the_state():
    model, patched = pair()
    cache = transformers.DynamicCache(config=model.config)
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    with torch.no_grad():
        pieces = IDS.split([2, 1, 40, 1, 3, 30], dim=1)
        # The two take turns, so each must understand what the other leaves.
        turns = zip((patched, patched, patched, model, patched, patched), pieces, strict=True)
        logits = [runner(ids, **{name: cache}, use_cache=True).logits for runner, ids in turns]
        assert error(torch.cat(logits, dim=1), model(IDS).logits) < 1e-5


def test_a_cache_as_transformers_5_20_passes_it(monkeypatch):
    model, patched = pair()
    x = torch.randn(2, 20, 32)
    expected = model.model.layers[0].linear_attn(x)
    for name in ("get_recurrent_state", "is_recording_past"):
        monkeypatch.delattr(transformers.Cache, name, raising=False)
    cache, mixer = (
        transformers.DynamicCache(config=model.config),
        patched.model.layers[0].linear_attn,
    )
    monkeypatch.setattr(type(mixer), "forward", None)
    with torch.no_grad():
        parts = [mixer(part, cache_params=cache) for part in x.split([9, 1, 10], dim=1)]
    assert error(torch.cat(parts, dim=1), expected) < 1e-5


def test_bfloat16_is_no_worse_than_transformers_own():
    model, patched = pair()
    expected = gradients(copy.deepcopy(model).bfloat16().float())
    ours, theirs = gradients(patched.bfloat16()), gradients(model.bfloat16())
    assert {x.dtype for x in ours[1:]} == {torch.bfloat16}
    assert sum(map(error, ours, expected)) < sum(map(error, theirs, expected))


def test_what_no_kernel_takes_is_left_alone():
    assert operators(pair(hidden_act="gelu")[1]) == {"_Norm"}
    assert operators(pair()[1].double()) == set()
    norm = pair("llama")[0].model.norm
    assert patches(type("Inherits", (type(norm),), {})(8))
    assert not patches(type("LlamaRMSNorm", (type(norm),), {"forward": abs})(8))


def test_gradients_keep_their_bits_on_any_threads():
    _, patched = pair()
    results = []
    try:
        for count in (1, 2, 5):
            threads.set_count(count)
            results.append(torch.cat([x.flatten() for x in gradients(patched)]))
    finally:
        threads.set_count(None)
    assert all(torch.equal(result, results[0]) for result in results)


def test_the_kernels_trace_into_one_graph():
    def layer(x, gates):
        qkv = causal_conv(swiglu(x, x), x[0, :3].T)
        out, _ = delta_rule(qkv, -gates, gates, 1, 4)
        return rms_norm(out, x[0, 0, :8], 1e-6, -out).sum()

    inputs = torch.rand(1, 5, 24, requires_grad=True), torch.rand(1, 5, 2, requires_grad=True)
    traced = torch.compile(layer, backend="aot_eager", fullgraph=True)
    results = (torch.autograd.grad(function(*inputs), inputs) for function in (traced, layer))
    assert max(map(error, *results)) < 1e-6


def test_wrong_shapes_are_refused():
    x, gates = torch.ones(1, 5, 24), torch.ones(1, 5, 2)
    for refused in (
        lambda: rms_norm(x, torch.ones(23), 0.0),
        lambda: rms_norm(x, torch.ones(24), 0.0, gates),
        lambda: swiglu(x, gates),
        lambda: causal_conv(x, torch.ones(23, 4)),
        lambda: causal_conv(x, torch.ones(24, 17)),
        lambda: delta_rule(x, gates, gates, 1, 12),
        lambda: delta_rule(x, gates, gates[:, :4], 1, 4),
        lambda: delta_rule(x, gates, gates, 1, 4, torch.ones(1, 2, 4, 4)),
    ):
        with pytest.raises(ValueError, match=r"shape|taps|heads"):
            refused()


class Head:
    """Multiplies with PyTorch, and lists the shape of each chunk of logits."""

    def __init__(self):
        self.chunks = []

    def logits(self, x, part, first, out):
        self.chunks.append((len(x), len(part)))
        torch.mm(x, part.float().T, out=out)

    def input_gradient(self, d_logits, part, first):
        return d_logits @ part.float()

    def weight_gradient(self, d_logits, x, out):
        torch.mm(d_logits.T, x, out=out)


@pytest.fixture(params=[16, 112], ids=["narrow", "with room for the logits"])
def operands(monkeypatch, request):
    monkeypatch.setattr(cross_entropy, "CHUNK", 40)
    torch.manual_seed(0)
    labels, width = IDS.clone(), request.param
    labels[:, :27] = -100
    return torch.randn(154, width), torch.randn(101, width) * (16 / width) ** 0.5, labels.flatten()


def plain_loss(x, weight, labels, scale=1.0):
    """The summed loss, and the gradients of `scale` times that."""
    x, weight = x.double().requires_grad_(), weight.double().requires_grad_()
    loss = functional.cross_entropy(x @ weight.T, labels, reduction="sum")
    return loss, *torch.autograd.grad(loss * scale, (x, weight))


def fused_loss(x, weight, labels, scale=1.0, head=None, trains=True):
    head = head or Head()
    loss, kept, powers = head_cross_entropy(x, weight, labels, head, -100, True, trains)
    return loss, *head_gradients(x if trains else None, weight, head, kept, scale, powers)


@pytest.mark.parametrize("scale", [1, 1e-8, 1e6])
@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 3e-6), (torch.bfloat16, 4e-3)])
def test_cross_entropy(operands, scale, dtype, limit):
    x, weight, labels = operands
    x, weight = x.to(dtype), weight.to(dtype)
    expected = plain_loss(x, weight, labels, scale)
    assert max(map(error, fused_loss(x, weight, labels, scale), expected)) < limit
    assert min(map(error, fused_loss(x, weight, labels.roll(1), scale), expected)) > limit


def test_cross_entropy_keeps_its_digits_when_sure():
    operands = 25 * torch.eye(4), torch.eye(4), torch.arange(4)
    assert max(map(error, fused_loss(*operands), plain_loss(*operands))) < 1e-4


@pytest.mark.parametrize("trains", [False, True])
def test_only_chunks_of_counted_rows_are_multiplied(operands, trains):
    head = Head()
    fused_loss(*operands, head=head, trains=trains)
    again = trains and operands[0].shape[1] < 112  # the 100 rows, padded
    assert head.chunks == [(112, 40), (112, 40), (112, 21)] * (1 + again)


@pytest.mark.parametrize("label", [101, -1])
def test_a_label_outside_the_vocabulary_is_named(operands, label):
    x, weight, labels = operands
    labels[127] = label
    with pytest.raises(IndexError, match=f"label {label} is outside"):
        fused_loss(x, weight, labels)


def test_a_rule_that_was_traced_without_gradients_still_has_them():
    def rule(qkv, gates):
        return delta_rule(qkv, -gates, gates, 1, 4)[1].square().sum()

    inputs = torch.rand(1, 5, 24), torch.rand(1, 5, 2)
    traced = make_fx(rule)(*inputs)
    inputs = [x.requires_grad_() for x in inputs]
    results = (torch.autograd.grad(function(*inputs), inputs) for function in (traced, rule))
    assert all(
        torch.equal(ours, expected) and ours.any() for ours, expected in zip(*results, strict=True)
    )

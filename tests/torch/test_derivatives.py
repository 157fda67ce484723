"""Every way to differentiate an offloaded model gives what it gives for the plain one."""

import pytest
import torch
import transformers
from support.torch_models import SIZES, error, llama, tokens, twins
from torch import func, nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel

import pumice
from pumice.torch import offload, report
from pumice.torch.kernels import tensors

pytestmark = pytest.mark.usefixtures("one_torch_thread", "fused_loss", "plain_attention")

LABELS = tokens(1, 6).masked_fill(torch.arange(6) == 2, -100)
X, V = torch.randn(2, 1, 6, 64, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def plain_attention():
    """PyTorch's fused attention has only first derivatives in reverse mode."""
    with sdpa_kernel(SDPBackend.MATH):
        yield


def hybrid():
    """It has every operator and every kernel."""
    sizes = SIZES | {"num_hidden_layers": 2, "num_key_value_heads": 2, "head_dim": 16}
    sizes |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    sizes |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "initializer_range": 0.1}
    config = transformers.Qwen3_5TextConfig(
        **sizes, layer_types=["linear_attention", "full_attention"], use_cache=False
    )
    config.tie_word_embeddings = True
    torch.manual_seed(0)
    model = transformers.Qwen3_5ForCausalLM(config)
    model.model.layers[0].linear_attn.dt_bias.data.fill_(-4)
    return model


@pytest.fixture(scope="module")
def pair():
    with pumice.open("emulator") as device:
        yield twins(hybrid(), device)


def loss_of(model):
    return lambda x: model(inputs_embeds=x, labels=LABELS).loss


def slope(model, **options):
    x = X.clone().requires_grad_()
    return x, torch.autograd.grad(loss_of(model)(x), x, **options)[0]


def flat(tensors):
    return torch.cat([x.flatten() for x in tensors])


def hessian_vector(model):
    x, first = slope(model, create_graph=True)
    # With a term that has a graph in any case, a missing one raises no error.
    return torch.autograd.grad(((first + 1e-3 * x) * V).sum(), x)[0]


def gradient_penalty(model):
    _, first = slope(model, create_graph=True)
    return flat(torch.autograd.grad(first.square().sum(), list(model.parameters())))


def third_order(model):
    x, first = slope(model, create_graph=True)
    (second,) = torch.autograd.grad(first, x, V, create_graph=True)
    return torch.autograd.grad(second, x, V)[0]


def second_order_in_the_logits(model):
    output = model(inputs_embeds=X, labels=LABELS)
    (first,) = torch.autograd.grad(output.loss, output.logits, create_graph=True)
    return torch.autograd.grad(first.square().sum(), output.logits)[0]


def dual_input(model):
    with forward_ad.dual_level():
        logits = model(inputs_embeds=forward_ad.make_dual(X, V), labels=LABELS).logits
        return forward_ad.unpack_dual(logits).tangent


def dual_weight(model):
    name = "model.layers.0.mlp.up_proj.weight"
    with forward_ad.dual_level():
        weight = model.get_parameter(name).detach()
        dual = {name: forward_ad.make_dual(weight, weight.flip(0))}
        logits = func.functional_call(model, dual, (), {"inputs_embeds": X}).logits
        return forward_ad.unpack_dual(logits).tangent


def pullback(model):
    """The backward pass alone, of a forward pass that ran on the device."""
    x = X.clone().requires_grad_()
    loss, inputs = loss_of(model)(x), [x, *model.parameters()]
    return loss, inputs


def dual_gradient(model):
    loss, inputs = pullback(model)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.tensor(1.0), torch.tensor(2.0))
        found = torch.autograd.grad(loss, inputs, dual, create_graph=True)
        return flat(forward_ad.unpack_dual(x).tangent for x in found)


def batched_gradients(model):
    scales = torch.tensor([1.0, -2.0])
    return flat(torch.autograd.grad(*pullback(model), scales, is_grads_batched=True))


def vmap_of_backward(model):
    loss, inputs = pullback(model)
    return flat(func.vmap(lambda v: torch.autograd.grad(loss, inputs, v))(torch.tensor([1.0, 3.0])))


def gradients_for_each_sample(model):
    def loss(weights, x):
        return func.functional_call(model, weights, (), {"inputs_embeds": x, "labels": LABELS}).loss

    weights = {name: x.detach() for name, x in model.named_parameters()}
    return flat(func.vmap(func.grad(loss), (None, 0))(weights, torch.stack([X, V])).values())


def along_two_lines(model):
    return lambda steps: loss_of(model)(X * steps[0] + V * steps[1])


STEPS = torch.tensor([1.0, 0.5])
WAYS = {
    "jvp": lambda model: func.jvp(loss_of(model), (X,), (V,))[1],
    "jacfwd": lambda model: func.jacfwd(along_two_lines(model))(STEPS),
    "jacrev": lambda model: func.jacrev(loss_of(model))(X),
    "func.hessian": lambda model: func.hessian(along_two_lines(model))(STEPS),
    "hessian": lambda model: torch.autograd.functional.hessian(
        along_two_lines(model), STEPS, vectorize=True
    ),
    "hvp": lambda model: torch.autograd.functional.hvp(loss_of(model), X, V)[1],
} | {
    way.__name__: way
    for way in (
        hessian_vector,
        gradient_penalty,
        third_order,
        second_order_in_the_logits,
        dual_input,
        dual_weight,
        dual_gradient,
        batched_gradients,
        vmap_of_backward,
        gradients_for_each_sample,
    )
}


@pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore:.*torch.jit.script")
@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_a_derivative_is_pytorchs(pair, way):
    ours, expected = map(way, pair)
    assert expected.any() and error(ours, expected) < 1e-2


def test_a_kernel_that_skips_its_second_derivative_fails_that_check(pair, monkeypatch):
    def first_order_only(*arguments, real=tensors.twin_gradients):
        return [None if x is None else x.detach() for x in real(*arguments)]

    monkeypatch.setattr(tensors, "twin_gradients", first_order_only)
    assert error(*map(hessian_vector, pair)) > 0.1


@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable:FutureWarning")
def test_a_gradient_penalty_under_autocast_is_as_good_as_pytorchs(pair):
    """bfloat16 leaves each a few percent from the truth, so they can't be held to each other."""

    def penalty(model, x, autocast=True):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = loss_of(model)(x)
        (first,) = torch.autograd.grad(loss, x, create_graph=True)
        return flat(torch.autograd.grad(first.square().sum(), list(model.parameters())))

    inputs = [x.clone().requires_grad_() for x in (X, V, -X, -V)]
    truths = [penalty(pair[1], x, autocast=False) for x in inputs]
    ours, pytorchs = (
        sum(error(penalty(model, x), truth) for x, truth in zip(inputs, truths, strict=True))
        for model in pair
    )
    assert ours <= pytorchs < 0.1 * len(inputs)


def test_second_derivatives_under_checkpointing(emulator):
    pair = twins(llama(initializer_range=0.1, use_cache=False), emulator)
    pair[0].gradient_checkpointing_enable()
    assert error(*map(gradient_penalty, pair)) < 1e-2


def test_a_gradient_of_zeros_without_memory(pair):
    x = X.clone().requires_grad_()
    assert not torch.autograd.grad(pair[0].model.norm(x).sgn().sum(), x)[0].any()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_the_report_counts_what_pytorch_did(emulator):
    layer = offload(nn.Linear(64, 4), emulator)
    func.jvp(layer, (X,), (V,))
    (row,) = report(layer).layers
    assert (row.place, row.npu_macs, row.cpu_macs) == ("CPU", 0, 6 * 64 * 4)
    assert not emulator.stats.submits
    layer(X)
    (row,) = report(layer).layers
    assert row.place == "NPU" and row.npu_macs == row.cpu_macs and "some calls" in row.reason


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("name", ["model.norm", "lm_head"])
def test_a_trace_has_the_values_and_refuses_forward_mode(pair, name):
    ours, expected = (model.get_submodule(name) for model in pair)
    traced = make_fx(ours)(X)
    assert error(traced(V), expected(V)) < 2e-3
    with pytest.raises(pumice.PumiceError, match="forward-mode"):
        func.jvp(traced, (X,), (V,))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_derivatives_of_a_compiled_model(pair):
    def derivatives(module):
        x = X.clone().requires_grad_()
        (first,) = torch.autograd.grad(module(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(first, x, V)[0], func.jvp(module, (X,), (V,))[1]

    ours, expected = (nn.Sequential(m.model.norm, m.model.layers[0].mlp) for m in pair)
    compiled = torch.compile(ours, backend="eager")
    assert max(map(error, derivatives(compiled), derivatives(expected))) < 1e-2
    tangent = torch.compile(lambda x: func.jvp(ours, (x,), (V,))[1], backend="aot_eager")(X)
    assert error(tangent, derivatives(expected)[1]) < 1e-2

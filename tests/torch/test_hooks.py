"""Hooks, parametrizations and tensor subclasses act on an offloaded model as on the plain one."""

import functools

import pytest
import torch
import transformers
from support.torch_models import assert_same_gradients, error, llama, tokens, twins
from torch import nn
from torch.nn.modules import module as every_module
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from pumice.torch import engine, head, offload, report

pytestmark = pytest.mark.usefixtures("one_torch_thread", "fused_loss")

IDS = tokens(2, 8)
LABELS = IDS.masked_fill(IDS % 3 == 0, -100)
RAMP = torch.linspace(0, 2, 301)


@pytest.fixture
def pair(emulator):
    return twins(llama(), emulator)


def scaled_by_a_hook(output):
    output.logits.register_hook(lambda gradient: gradient * RAMP)


def scaled_in_place_by_a_hook(output):
    output.logits.register_hook(lambda gradient: gradient.mul_(RAMP))


def scaled_by_a_hook_on_the_node(output):
    output.logits.grad_fn.register_prehook(lambda gradients: (gradients[0] * RAMP,))


def retained(output):
    output.logits.retain_grad()
    return lambda: output.logits.grad


def kept_by_a_hook(output):
    seen = []
    output.logits.register_hook(seen.append)
    return seen.pop


def asked_for(output):
    (gradient,) = torch.autograd.grad(output.loss, output.logits, retain_graph=True)
    return lambda: gradient


def hooked_and_then_edited(output):
    scaled_by_a_hook(output)
    output.logits.mul_(3)[..., :9] = 1
    output.loss = output.loss + output.logits.square().mean()


@pytest.mark.parametrize(
    "use",
    [
        scaled_by_a_hook,
        scaled_in_place_by_a_hook,
        scaled_by_a_hook_on_the_node,
        retained,
        kept_by_a_hook,
        asked_for,
        hooked_and_then_edited,
    ],
)
def test_the_gradient_of_logits_that_were_put_off(pair, use):
    readers = []
    for model in pair:
        output = model(IDS, labels=LABELS)
        readers.append(use(output))
        (3 * output.loss).backward()
    assert_same_gradients(*pair)
    pair[0].lm_head.weight.data.neg_()
    pair[0](IDS, labels=LABELS)  # so that the device too has lost the old weight
    if readers[0]:
        assert error(*(read() for read in readers)) < 2e-3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_an_ordinary_step_computes_neither_logits_nor_their_gradient(
    pair, monkeypatch, dtype, checkpointed
):
    def loss(ids):
        return model(ids, labels=LABELS, use_cache=False).loss

    model = pair[0].to(dtype)
    monkeypatch.setattr(head.Product, "compute", None)
    (checkpoint(loss, IDS, use_reentrant=False) if checkpointed else loss(IDS)).backward()
    assert model.lm_head.weight.grad.any()


def test_a_hook_survives_an_activation_in_place(emulator):
    def double_the_gradient(module, inputs, output):
        output.register_hook(lambda gradient: 2 * gradient)

    pair, x = (
        twins(nn.Sequential(nn.Linear(9, 5), nn.SiLU(inplace=True)), emulator),
        torch.ones(4, 9),
    )
    for model in pair:
        model[0].register_forward_hook(double_the_gradient)
        model(x).sum().backward()
    assert_same_gradients(*pair)


def scaled(values):
    return tuple(1.25 * x if torch.is_tensor(x) and x.is_floating_point() else x for x in values)


HOOKS = {
    "forward_pre_hook": lambda module, inputs: scaled(inputs),
    "forward_hook": lambda module, inputs, output: 1.25 * output,
    "full_backward_pre_hook": lambda module, d_outputs: scaled(d_outputs),
    "full_backward_hook": lambda module, d_inputs, d_outputs: scaled(d_inputs),
    "backward_hook": lambda module, d_inputs, d_outputs: scaled(d_inputs[:1]) + d_inputs[1:],
}


@pytest.mark.filterwarnings("ignore:.*[bB]ackward hook", "ignore:For backward hooks")
@pytest.mark.parametrize("is_global", [False, True])
@pytest.mark.parametrize("kind", HOOKS)
def test_module_hooks(pair, monkeypatch, kind, is_global):
    def hook(module, *values):
        return HOOKS[kind](module, *values) if module in hooked else None

    monkeypatch.setattr(every_module, "_global_is_full_backward_hook", None)
    for model in pair:
        mlp = model.model.layers[0].mlp
        hooked = [mlp.act_fn, mlp.up_proj, model.model.norm, model.lm_head]
        if is_global:
            handles = [getattr(every_module, f"register_module_{kind}")(hook)]
        else:
            handles = [getattr(module, f"register_{kind}")(hook) for module in hooked]
        try:
            hidden = model.model.norm(mlp(model.model.embed_tokens(IDS)))
            model.lm_head(hidden).square().mean().backward()
        finally:
            for handle in handles:
                handle.remove()
    assert_same_gradients(*pair, 4e-3)


CHANGES = {
    "a replaced forward": lambda mlp, _: setattr(mlp.act_fn, "forward", torch.tanh),
    "a hook that broadcasts": lambda mlp, _: mlp.up_proj.register_forward_hook(
        lambda module, inputs, output: output.mean(1, keepdim=True)
    ),
    "logits edited before the loss": lambda _, model: model.lm_head.register_forward_hook(
        lambda module, inputs, logits: logits.mul_(RAMP)
    ),
    "a backward hook on the head": lambda _, model: model.lm_head.register_full_backward_pre_hook(
        HOOKS["full_backward_pre_hook"]
    ),
    "pruning": lambda mlp, _: prune.l1_unstructured(mlp.down_proj, "weight", 0.5),
    "a parametrized head": lambda _, model: parametrizations.weight_norm(model.lm_head),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_inside_the_model(pair, change):
    for model in pair:
        change(model.model.layers[0].mlp, model)
        model(IDS, labels=LABELS).loss.backward()
    assert_same_gradients(*pair, 4e-3)


@pytest.mark.parametrize("offloads_again", [False, True])
@pytest.mark.parametrize("name", ["model.norm", "model.layers.0.mlp", "lm_head"])
def test_a_forward_that_is_replaced_on_the_class(pair, emulator, monkeypatch, name, offloads_again):
    kind = type(pair[0].get_submodule(name))
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", functools.wraps(forward)(lambda *x: 2 * forward(*x)))
    if offloads_again:
        offload(pair[0], emulator)
    assert error(*(model(IDS).logits for model in pair)) < 3e-3


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_parametrization_runs_once_for_each_call(emulator, dtype):
    class Counting(nn.Module):
        runs = 0

        def forward(self, weight):
            self.runs += 1
            return weight

    model = twins(llama().to(dtype), emulator)[0]
    for module in (model.model.norm, model.lm_head):
        nn.utils.parametrize.register_parametrization(module, "weight", counting := Counting())
        counting.runs = 0
        module(torch.ones(2, 64, dtype=dtype))
        report(model)
        assert counting.runs == 1


def test_a_tensor_subclass_keeps_its_own_arithmetic(emulator):
    class Negating(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs)
            return -result if func is nn.functional.linear else result

    pair, x = twins(nn.Linear(9, 5), emulator), torch.ones(4, 9).as_subclass(Negating)
    assert torch.equal(*(layer(x) for layer in pair))


class Flipping(transformers.LogitsProcessor):
    def __init__(self, model):
        self.weight = model.lm_head.weight

    def __call__(self, ids, scores):
        self.weight.data.neg_()
        return scores


@pytest.mark.parametrize("by_hook", [False, True])
def test_generate_sees_a_weight_that_the_users_code_changes(emulator, by_hook):
    def generate(model):
        flip, options = Flipping(model), {"max_new_tokens": 3, "pad_token_id": 0}
        if by_hook:
            model.lm_head.register_forward_hook(lambda module, x, logits: flip(x, logits))
        return model.generate(IDS, logits_processor=[] if by_hook else [flip], **options)

    pair = twins(llama(initializer_range=0.2, tie_word_embeddings=False).eval(), emulator)
    assert torch.equal(*map(generate, pair))


def test_otherwise_generate_reads_each_weight_once(pair, monkeypatch):
    reads, read = [], engine._read
    monkeypatch.setattr(engine, "_read", lambda weight: reads.append(weight) or read(weight))
    stop = [transformers.MaxTimeCriteria(600)]
    pair[0].generate(IDS, max_new_tokens=3, pad_token_id=0, stopping_criteria=stop)
    assert len(reads) == 8

import copy
import pickle

import numpy as np
import pytest
import torch
import transformers
from support.torch_models import SIZES, assert_same_gradients, error, llama, tokens, twins

import pumice

pytestmark = pytest.mark.usefixtures("one_torch_thread", "fused_loss")

IDS = tokens(2, 16)


@pytest.fixture
def pair(emulator):
    return twins(llama(), emulator)


SOME = IDS.masked_fill(IDS % 3 == 0, -100)
LABELS = {
    "ignored": {"labels": SOME},
    "accumulated": {"labels": SOME, "num_items_in_batch": torch.tensor(99)},
    "counted by an int": {"labels": SOME, "num_items_in_batch": 7},
    "shifted": {"labels": IDS, "shift_labels": SOME},
}


@pytest.mark.parametrize("options", LABELS.values(), ids=LABELS)
def test_the_loss_needs_no_logits(pair, options):
    ours, expected = (each(IDS, **options) for each in pair)
    (ours.loss + expected.loss).backward()
    assert ours.logits.shape == expected.logits.shape and not ours.logits.is_read
    assert error(ours.loss, expected.loss) < 1e-5
    assert_same_gradients(*pair)


def test_without_labels_the_loss_is_as_pytorch_has_it(pair):
    model, none = pair[0], torch.full_like(IDS, -100)
    loss = model(IDS, labels=none).loss
    loss.backward()
    assert loss.isnan() and not any(parameter.grad.any() for parameter in model.parameters())
    assert model(IDS, labels=none, num_items_in_batch=5).loss == 0


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def test_a_second_loss_on_the_logits(pair):
    for each in pair:
        output = each(IDS, labels=IDS)
        output.logits[:, 0] = 0
        (output.loss + Double.apply(output.logits).square().mean()).backward()
    assert_same_gradients(*pair)


EDITS = {
    "squeeze": lambda x: x.unsqueeze_(0).unsqueeze_(0).squeeze_(0),
    "transpose": lambda x: x.transpose_(1, 2),
    "through a view": lambda x: x.view(-1)[::2].mul_(3),
    "through data": lambda x: x.data.mul_(2),
    "new data": lambda x: setattr(x, "data", 2 * x.data),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_in_place(pair, edit):
    outputs = [each(IDS, labels=IDS) for each in pair]
    for output in outputs:
        edit(output.logits)
        (output.loss + output.logits[0, 1].square().mean()).backward()
    assert error(*(output.logits for output in outputs)) < 2e-3
    assert_same_gradients(*pair)


READERS = {
    "numpy": lambda x: x.cpu().float().numpy(),
    "array": np.asarray,
    "list": lambda x: x.tolist(),
    "dlpack": np.from_dlpack,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "deepcopy": copy.deepcopy,
    "detach": lambda x: x.detach().numpy(),
    "data": lambda x: x.data.numpy(),
    "cat": lambda x: torch.cat([x[:1], x[1:]]),
    "in place": lambda x: x.mul_(2).div_(2),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_every_way_to_read_them(pair, mode):
    model, reference = pair
    with mode():
        expected = reference(IDS).logits
        for name, read in READERS.items():
            values = torch.tensor(np.asarray(read(model(IDS, labels=IDS).logits))).float()
            assert error(values, expected) < 2e-3, name
        logits = model(IDS, labels=IDS).logits
    assert repr(logits).startswith("tensor([[[") and error(logits, expected) < 2e-3


def test_they_are_those_of_the_forward_pass_or_an_error(pair):
    model, reference = pair
    first, second = (model(IDS, labels=IDS) for _ in range(2))
    unlabelled = model(IDS, labels=torch.full_like(IDS, -100))
    first.loss.backward()
    torch.optim.AdamW(model.parameters(), 0.1, fused=True).step()
    assert error(first.logits, reference(IDS).logits) < 2e-3
    assert error(model(IDS, labels=IDS).logits, first.logits) > 0.1
    assert error(unlabelled.logits, first.logits) < 1e-5
    with pytest.raises(pumice.PumiceError, match="before the optimiser's step"):
        second.logits.argmax()


@torch.no_grad()
def test_changing_the_hidden_states_leaves_them_alone(pair):
    ours, expected = (each(IDS, labels=IDS, output_hidden_states=True) for each in pair)
    ours.hidden_states[-1].mul_(2)
    assert error(ours.logits, expected.logits) < 2e-3


def test_a_model_that_scales_its_logits_gets_the_plain_loss(emulator):
    model = transformers.GraniteForCausalLM(transformers.GraniteConfig(**SIZES, logits_scaling=0.1))
    ours, expected = (each(IDS, labels=IDS) for each in twins(model, emulator))
    assert error(ours.loss, expected.loss) < 1e-4


@pytest.mark.parametrize("padding", [None, int(IDS[0, 0])])
def test_a_tied_embedding_adds_its_rows_to_the_heads_gradient(emulator, padding):
    pair, ids = twins(llama(pad_token_id=padding), emulator), IDS.repeat(1, 2)
    output, places = pair[0](ids, labels=ids), []
    output.logits.grad_fn.register_hook(lambda found, _: places.append(found[1].data_ptr()))
    (output.loss + pair[1](ids, labels=ids).loss).backward()
    assert places == [pair[0].lm_head.weight.grad.data_ptr()]
    assert_same_gradients(*pair)


def test_a_pass_that_skips_the_head(pair):
    for each in pair:
        output = each(IDS, labels=IDS, output_hidden_states=True)
        output.loss.backward(retain_graph=True)
        each.zero_grad()
        output.hidden_states[-1].sin().sum().backward()
    assert_same_gradients(*pair)


@pytest.mark.parametrize("edit", [lambda x: x.mul_(3), torch.Tensor.detach])
def test_a_hook_may_change_the_embeddings(pair, edit):
    for each in pair:
        each.model.embed_tokens.register_forward_hook(lambda module, ids, rows: edit(rows))
        each(IDS, labels=IDS).loss.backward()
    assert_same_gradients(*pair)


def test_second_derivatives_of_a_tied_weight(pair):
    for each in pair:
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            loss = each(IDS, labels=IDS).loss
        (slope,) = torch.autograd.grad(loss, each.lm_head.weight, create_graph=True)
        slope.square().sum().backward()
    assert_same_gradients(*pair)


def test_the_logits_wait_in_the_gradient_for_one_backward_pass(pair, emulator):
    losses, macs = [each(IDS, labels=IDS).loss for each in pair], []
    for scale in (1, 3):
        before = emulator.stats.npu_macs
        (scale * sum(losses)).backward(retain_graph=True)
        macs.append(emulator.stats.npu_macs - before)
        assert_same_gradients(*pair)
    assert macs[1] - macs[0] == IDS.numel() * pair[0].lm_head.weight.numel()

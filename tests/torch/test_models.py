import copy
import inspect
import pickle

import peft
import pytest
import torch
import transformers
from support.torch_models import (
    SIZES,
    VOCABULARY,
    assert_same_gradients,
    error,
    gradient_errors,
    llama,
    tokens,
    twins,
)

from pumice.torch import offload, report, restore

pytestmark = pytest.mark.usefixtures("one_torch_thread", "fused_loss")


def gpt2():
    config = transformers.GPT2Config(vocab_size=VOCABULARY, n_embd=64, n_layer=1, n_head=2)
    return transformers.GPT2LMHeadModel(config)


def bert():
    config = transformers.BertConfig(**SIZES)
    return transformers.BertForMaskedLM(config)


def t5():
    config = transformers.T5Config(
        vocab_size=VOCABULARY,
        d_model=64,
        d_kv=32,
        d_ff=96,
        num_layers=1,
        num_heads=2,
        feed_forward_proj="gated-gelu",  # rounding can flip a ReLU, and its gradient with it
        decoder_start_token_id=0,
    )
    return transformers.T5ForConditionalGeneration(config)


def mistral():
    config = transformers.MistralConfig(**SIZES, num_key_value_heads=2, sliding_window=5)
    return transformers.MistralForCausalLM(config)


@pytest.mark.parametrize("make", [llama, gpt2, bert, t5, mistral])
def test_a_padded_batch_forward_and_backward(emulator, make):
    torch.manual_seed(0)
    model, reference = twins(make().eval(), emulator)
    ids, mask = tokens(2, 13), torch.arange(13) >= torch.tensor([[0], [4]])
    labels = ids.masked_fill(~mask.roll(1, 1) | ~mask, -100)
    ours, expected = (each(ids, attention_mask=mask, labels=labels) for each in (model, reference))
    assert error(ours.logits, expected.logits) < 3e-3
    (ours.loss + expected.loss).backward()
    errors = gradient_errors(model, reference)
    # The softmax ignores a bias of the keys, so that gradient is only rounding.
    assert max(e for name, e in errors.items() if "key.bias" not in name) < 4e-3
    rows = [row for row in report(model).layers if row.kind in ("Linear", "Conv1D")]
    rows += [row for row in report(model).layers if "Attention" in row.kind]
    assert rows[-1].reason == "both products" and all(row.npu_macs for row in rows)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"cache_implementation": "static"}])
def test_generate(emulator, options):
    model, reference = twins(llama(initializer_range=0.2).eval(), emulator)
    mask = (torch.arange(6) >= torch.tensor([[0], [2]])).long()
    options = options | {"attention_mask": mask, "max_new_tokens": 5, "pad_token_id": 0}
    first = model.generate(tokens(2, 6), **options)
    assert torch.equal(first, reference.generate(tokens(2, 6), **options))
    for each in (model, reference):
        each.model.layers[0].mlp.down_proj.weight.data.neg_()
    second = model.generate(tokens(2, 6), **options)
    assert torch.equal(second, reference.generate(tokens(2, 6), **options))
    assert not torch.equal(first, second)


def test_several_tokens_follow_a_cache(emulator):
    model, reference = twins(llama().eval(), emulator)
    ids = tokens(1, 20)
    with torch.no_grad():
        cache = model(ids[:, :11], use_cache=True)[1]
        later = model(ids[:, 11:], None, None, cache).logits
        assert error(later, reference(ids).logits[:, 11:]) < 2e-3


@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable:FutureWarning")
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_accumulation(emulator, reentrant):
    model, reference = twins(llama(), emulator)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for seed in range(2):
        ids = tokens(1, 9 + seed, seed=seed)
        for each in (model, reference):
            each(ids, labels=ids, use_cache=False).loss.backward()
    assert_same_gradients(model, reference)


def test_training_tied_weights_then_saving(emulator, tmp_path):
    model, reference = twins(llama(), emulator)
    ids, curves = tokens(2, 16), []
    for each in (model, reference):
        optimizer, losses = torch.optim.AdamW(each.parameters(), 1e-2, fused=True), []
        for _ in range(5):
            losses.append(each(ids, labels=ids).loss)
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        curves.append(torch.stack(losses))
    assert error(*curves) < 1e-3 and curves[0][-1] < 0.7 * curves[0][0]
    model.save_pretrained(tmp_path)
    assert "pumice" not in (tmp_path / "config.json").read_text()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert error(model(ids).logits, loaded(ids).logits) < 2e-3


def test_bfloat16(emulator):
    model, reference = twins(llama().bfloat16(), emulator)
    ids = tokens(2, 16)
    ours, expected = (each(ids, labels=ids) for each in (model, reference))
    assert error(ours.logits, expected.logits) < 2e-2
    (ours.loss + expected.loss).backward()
    assert_same_gradients(model, reference, 4e-2)


@pytest.mark.parametrize("offload_first", [False, True])
def test_peft_trains_and_merges(emulator, offload_first):
    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(
            target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM"
        )
        return peft.get_peft_model(model, config)

    reference, ids = adapted(llama()), tokens(2, 16)
    model = (
        adapted(offload(llama(), emulator))
        if offload_first
        else offload(adapted(llama()), emulator)
    )
    for each in (model, reference):
        each(input_ids=ids, labels=ids).loss.backward()
    assert_same_gradients(model, reference)
    places = {row.name.rpartition("q_proj.")[2]: row.place for row in report(model).layers}
    assert (places["base_layer"], places["lora_A.default"]) == ("NPU", "CPU")
    # PEFT merges through `.data`, which no version counter sees.
    assert error(model.merge_and_unload()(ids).logits, reference(ids).logits) < 2e-3


def halve_neurons(model):
    model.model.layers[0].mlp.act_fn.register_forward_hook(lambda _, x, y: y / 2)


def double_the_logits_gradient(model):
    def hook(module, inputs, logits):
        logits.register_hook(lambda gradient: 2 * gradient)

    model.lm_head.register_forward_hook(hook)


@pytest.mark.parametrize("add_hook", [halve_neurons, double_the_logits_gradient])
def test_hooks_run_where_a_kernel_would_skip_them(emulator, add_hook):
    model, reference = twins(llama(), emulator)
    ids = tokens(1, 9)
    for each in (model, reference):
        add_hook(each)
        each(ids, labels=ids).loss.backward()
    assert_same_gradients(model, reference)


def test_restore_copy_and_signature(emulator):
    model, reference = twins(llama().eval(), emulator)
    ids = tokens(1, 9)
    for name in ("forward", "generate"):
        signatures = [inspect.signature(getattr(each, name)) for each in (model, reference)]
        assert signatures[0] == signatures[1]
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(other(ids, labels=ids).loss, model(ids, labels=ids).loss)
    assert torch.equal(restore(model)(ids).logits, reference(ids).logits)
    assert model.config._attn_implementation == "sdpa"
    for ours, theirs in zip(model.modules(), reference.modules(), strict=True):
        assert vars(ours).keys() == vars(theirs).keys()


def test_a_model_that_shares_the_config_stays_plain(emulator):
    model, ids = llama().eval(), tokens(1, 9)
    other = type(model)(model.config).eval()
    before = other(ids).logits
    offload(model, emulator)
    assert torch.equal(other(ids).logits, before) and not emulator.stats.submits


def test_eager_attention_is_left_alone_and_reported(emulator):
    model = offload(llama(attn_implementation="eager"), emulator)
    assert model(tokens(1, 9), output_attentions=True).attentions[0].shape == (1, 4, 9, 9)
    (row,) = (row for row in report(model).layers if row.name.endswith("self_attn"))
    assert row.place == "CPU" and "'eager'" in row.reason


@pytest.mark.slow
def test_torch_compile(emulator):
    model, reference = twins(llama(), emulator)
    ids = tokens(1, 9)
    for each in (torch.compile(model, backend="aot_eager"), reference):
        each(ids, labels=ids).loss.backward()
    assert_same_gradients(model, reference)
    assert emulator.stats.npu_macs

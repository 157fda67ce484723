"""Tiny random models, saved by transformers, and transformers' own results for a folder."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, pre_tokenizers, processors, trainers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMULATORS = ["emulator", "emulator:rocket"]

START, END, TURN = 0, 1, 2
TOKENS = 300
# Like Qwen's, the models' vocabulary is padded beyond their tokenizer's.
VOCABULARY = 328
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 1024,
    "bos_token_id": START,
    "eos_token_id": END,
}


def _transformers():
    pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    transformers.logging.disable_progress_bar()
    return transformers


def random_weights(model):
    """Gives every tensor, norms and biases too, a real effect on the logits."""
    import torch

    # Gemma's norms add the 1 themselves. At 2, its logits would go far past their soft cap.
    centre = 0 if model.config.model_type.startswith("gemma") else 1
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.named_parameters():
        noise = torch.randn(tensor.shape, generator=generator)
        if tensor.ndim == 1:
            tensor.data = 0.3 * noise + centre * ("norm" in name)
        else:
            tensor.data = noise * 1.5 / tensor.shape[-1] ** 0.5
    return model


def save_tiny_model(folder, model_type="llama", shard_size="1GB", **config):
    """Saves a model with a tokenizer and a chat template, and returns its folder."""
    transformers = _transformers()
    config = transformers.AutoConfig.for_model(model_type, **SIZES | config)
    model = random_weights(transformers.AutoModelForCausalLM.from_config(config))
    model.save_pretrained(folder, max_shard_size=shard_size)
    save_tokenizer(Path(folder))
    return Path(folder)


@functools.cache
def byte_tokenizer():
    """Byte-level BPE that adds a start token, and splits every non-ASCII character."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=TOKENS,
        special_tokens=["<s>", "</s>", "<|turn|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    text = "the user asks what the capital of the island is, and the assistant answers in a hurry"
    tokenizer.train_from_iterator([text], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", START)]
    )
    assert tokenizer.get_vocab_size() == TOKENS
    return tokenizer


def save_tokenizer(folder):
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    edit_json(
        folder / "tokenizer_config.json",
        tokenizer_class="PreTrainedTokenizerFast",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=TEMPLATE,
    )


def edit_json(path, drop=(), **changes):
    content = json.loads(path.read_text("utf-8")) if path.exists() else {}
    kept = {key: value for key, value in content.items() if key not in drop}
    path.write_text(json.dumps(kept | changes), "utf-8")


def edit_tensors(folder, change):
    """Lets `change` alter the dict of the folder's PyTorch tensors in place."""
    from safetensors.torch import load, save_file

    path = folder / "model.safetensors"
    tensors = load(path.read_bytes())
    change(tensors)
    path.unlink()
    save_file(tensors, path, metadata={"format": "pt"})


def save_lora(folder, seed=0):
    """An adapter for a tiny model, with a matrix's factors and a norm saved whole."""
    from safetensors.numpy import save_file

    rng, layer = np.random.default_rng(seed), "base_model.model.model.layers.0."
    shapes = {"self_attn.k_proj.lora_A": (2, 64), "self_attn.k_proj.lora_B": (32, 2)}
    shapes["input_layernorm"] = (64,)
    folder.mkdir(exist_ok=True)
    tensors = {f"{layer}{name}.weight": rng.random(shapes[name], np.float32) for name in shapes}
    save_file(tensors, folder / "adapter_model.safetensors")
    edit_json(folder / "adapter_config.json", peft_type="LORA", r=2, lora_alpha=1)
    return folder


def random_ids(count, seed=0):
    return np.random.default_rng(seed).integers(3, TOKENS, count).tolist()


def transformers_model(folder):
    auto = _transformers().AutoModelForCausalLM
    return auto.from_pretrained(folder, dtype="float32").requires_grad_(False)


def transformers_tokenizer(folder):
    return _transformers().AutoTokenizer.from_pretrained(folder)


def logits_of(model, ids):
    import torch

    with torch.no_grad():
        return model(input_ids=torch.tensor([ids])).logits[0].numpy()


def greedy_ids_of(model, ids, count, **options):
    import torch

    prompt = torch.tensor([ids])
    result = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=count,
        do_sample=False,
        eos_token_id=None,
        **options,
    )
    return result[0, len(ids) :].tolist()


def relative_error(logits, expected):
    assert logits.shape == expected.shape
    return np.linalg.norm(logits - expected) / np.linalg.norm(expected)


def mean_kl(logits, expected):
    import torch

    ours, exact = (torch.from_numpy(each).double().log_softmax(-1) for each in (logits, expected))
    return float((exact.exp() * (exact - ours)).sum(-1).mean())

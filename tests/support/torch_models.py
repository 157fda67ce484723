"""Tiny random PyTorch models, and comparisons of an offloaded one with its plain twin."""

import copy
import math

import torch
import transformers

import pumice.torch

VOCABULARY = 301
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
}


def llama(**changes):
    sizes = SIZES | {"num_key_value_heads": 2, "tie_word_embeddings": True}
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes | changes))


def hybrid(seed=0, remembers=True):
    """Three Gated DeltaNet layers and one of attention, as in each block of Qwen3.5.

    One that `remembers` has time steps from 0.001 to 0.1, which carry a state across chunks. As
    transformers initialises it, most heads forget their state within one token.
    """
    config = transformers.Qwen3_5TextConfig(
        vocab_size=1000,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=4,
        layer_types=[*["linear_attention"] * 3, "full_attention"],
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        linear_num_key_heads=4,
        linear_num_value_heads=4,
        linear_key_head_dim=32,
        linear_value_head_dim=32,
        tie_word_embeddings=True,
    )
    torch.manual_seed(seed)
    model = transformers.Qwen3_5ForCausalLM(config)
    for layer in model.model.layers[:3] if remembers else ():
        layer.linear_attn.dt_bias.data.uniform_(math.log(1e-3), math.log(0.1))
    return model


def tokens(*shape, seed=0):
    return torch.randint(3, VOCABULARY, shape, generator=torch.Generator().manual_seed(seed))


def twins(model, device):
    """An offloaded copy, and the model itself."""
    return pumice.torch.offload(copy.deepcopy(model), device), model


def error(actual, expected):
    """The largest difference, as a share of the largest expected value."""
    assert actual.shape == expected.shape and actual.dtype == expected.dtype
    actual, expected = actual.detach().double(), expected.detach().double()
    difference = (actual - expected).abs().nan_to_num(torch.inf).max()
    return float(difference / expected.abs().max()) if difference else 0.0


def gradient_errors(model, reference):
    pairs = zip(model.named_parameters(), reference.parameters(), strict=True)
    return {name: error(p.grad, q.grad) for (name, p), q in pairs if q.grad is not None}


def assert_same_gradients(model, reference, tolerance=2.5e-3):
    errors = gradient_errors(model, reference)
    worst = max(errors, key=errors.get)
    assert errors[worst] <= tolerance, (worst, errors[worst])

"""Writes a GGUF file's metadata as the small files of a Hugging Face folder.

So one reader serves both, and a pack that is made from a GGUF file is like any other.
"""

import json
from typing import Any

from pumice.store.gguf.checkpoint import EMBEDDING, HEAD, LONG_FACTORS, ROPE_FACTORS, read_vector
from pumice.store.gguf.dialect import Dialect
from pumice.store.gguf.header import Header
from pumice.store.gguf.vocabulary import Vocabulary
from pumice.store.settings import Settings
from pumice.store.small import MODULES_FILE, Bundled, damaged
from pumice.store.sources import Sources

_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_YARN = {
    "original_context_length": "original_max_position_embeddings",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}
_EXPERTS = {
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}
_POOLINGS = {1: "mean", 2: "cls", 3: "lasttoken"}
# Settings with which llama.cpp computes something else, and the value that asks for nothing.
_NEUTRAL = {
    "expert_count": 0,
    "attention.causal": True,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "ssm.v_head_reordered": True,
}


def small_files(header: Header, dialect: Dialect, sources: Sources, *, text: bool) -> Bundled:
    """Without `text` there is no tokenizer, which is quicker."""
    config = _config(header, dialect, sources)
    files = {"config.json": config} | _embedding_steps(header)
    if text:
        name = header.metadata.word("general.name", "")
        vocabulary = Vocabulary(header.under("tokenizer.ggml"), config["vocab_size"], name)
        sampling = _renamed(header.under("general.sampling"), _SAMPLING)
        files["generation_config.json"] = sampling | {
            "do_sample": "temperature" in sampling,
            "eos_token_id": vocabulary.end_ids(),
            "suppress_tokens": header.metadata.values.get("tokenizer.ggml.suppress_tokens"),
        }
        names = {"chat_template": "default", "chat_template.tool_use": "tool_use"}
        templates = _renamed(header.under("tokenizer"), names)
        files["tokenizer_config.json"] = vocabulary.named_tokens() | {"chat_template": templates}
        if vocabulary.tokens:
            files["tokenizer.json"] = vocabulary.tokenizer()
    contents = {name: json.dumps(each, ensure_ascii=False).encode() for name, each in files.items()}
    path = header.paths[0]
    return Bundled(path, contents, {"config.json": path})


def _embedding_steps(header: Header) -> dict[str, Any]:
    """A file that names a pooling is an embedder. llama.cpp's server normalises its vectors."""
    own = header.under(header.metadata.word("general.architecture"))
    if not (pooling := own.count("pooling_type", 0, least=0)):
        return {}
    if pooling not in _POOLINGS:
        raise own.refusal("it is a reranker, which is not supported as a GGUF file.")
    steps = {"Transformer": "", "Pooling": "pooling", "Normalize": "normalize"}
    return {
        MODULES_FILE: [{"type": f"sentence_transformers.{x}", "path": steps[x]} for x in steps],
        "pooling/config.json": {"pooling_mode": _POOLINGS[pooling]},
    }


def _config(header: Header, dialect: Dialect, sources: Sources) -> dict[str, Any]:
    architecture = header.metadata.word("general.architecture")
    own, tensors = header.under(architecture), header.tensors
    followed = {
        "expert_count": dialect.has_experts,
        "rope.scaling.attn_factor": LONG_FACTORS["long_factor"] in tensors,
    }
    for key, neutral in _NEUTRAL.items():
        if own.values.get(key, neutral) != neutral and not followed.get(key):
            raise own.refusal(f"'{key}' is {own.values[key]!r:.60}; only {neutral} is supported.")
    if header.under("prism.hadamard").values:
        raise own.refusal("its weights need a rotation at run time. Use another file of the model.")
    if EMBEDDING not in tensors:
        raise damaged(header.paths[0], f"lacks '{EMBEDDING}'")
    hidden, heads = own.count("embedding_length"), own.count("attention.head_count")
    head_dim = own.count("attention.key_length", hidden // heads)
    turned = own.count("rope.dimension_count", head_dim)
    biased = {name.split(".")[-2] for name in tensors if name.endswith(".bias")}
    experts = _renamed(own, _EXPERTS) if dialect.has_experts else {}
    config = experts | {
        "model_type": dialect.model_type,
        "vocab_size": tensors[EMBEDDING].shape[0],
        "hidden_size": hidden,
        "intermediate_size": own.count("feed_forward_length", experts.get("moe_intermediate_size")),
        # The last blocks may predict further tokens, and take no part in the logits.
        "num_hidden_layers": own.count("block_count") - own.count("nextn_predict_layers", 0, 0),
        "num_attention_heads": heads,
        "num_key_value_heads": _kv_heads(own, heads),
        "head_dim": head_dim,
        "rms_norm_eps": own.number("attention.layer_norm_rms_epsilon"),
        "max_position_embeddings": own.count("context_length"),
        "tie_word_embeddings": HEAD not in tensors,
        "attention_bias": not biased.isdisjoint(("attn_q", "attn_qkv")),
        "mlp_bias": "ffn_up" in biased,
        "rope_theta": own.number("rope.freq_base", 10000.0),
        # The half keeps its product with the head's size from rounding to one less.
        "partial_rotary_factor": 1 if turned == head_dim else (turned + 0.5) / head_dim,
        "rope_scaling": _stretching(header, architecture, sources),
    }
    return config | dialect.settings(own, config)


def _kv_heads(own: Settings, heads: int) -> int:
    """Some files list the number for each layer, with 0 for one that has no attention."""
    key = "attention.head_count_kv"
    is_list = isinstance(own.values.get(key), list)
    if is_list and len(counts := set(own.items(key, int)) - {0}) == 1:
        return int(counts.pop())
    return own.count(key, heads)


def _stretching(header: Header, architecture: str, sources: Sources) -> dict[str, Any]:
    scaling = header.under(f"{architecture}.rope.scaling")
    factor = scaling.values.get(
        "factor", header.under(architecture).values.get("rope.scale_linear")
    )
    kind = scaling.word("type", "linear")
    if header.tensors.keys() >= set(LONG_FACTORS.values()):
        lists = {k: read_vector(header.tensors[n], sources, 2048) for k, n in LONG_FACTORS.items()}
        original = {"attention_factor": scaling.number("attn_factor", 1)} | _renamed(scaling, _YARN)
        return {"rope_type": "longrope", **original} | {k: x.tolist() for k, x in lists.items()}
    if kind != "none" and (kind != "linear" or factor not in (None, 0, 1)):
        if ROPE_FACTORS in header.tensors:
            raise scaling.refusal(f"RoPE type '{kind}' is not supported beside '{ROPE_FACTORS}'.")
        return {"rope_type": kind, "factor": factor or 1} | _renamed(scaling, _YARN)
    if entry := header.tensors.get(ROPE_FACTORS):  # how Llama 3's stretching is stored
        return {"rope_type": "per_pair", "factors": read_vector(entry, sources, 2048).tolist()}
    return {}


def _renamed(settings: Settings, names: dict[str, str]) -> dict[str, Any]:
    return {new: settings.values[old] for old, new in names.items() if old in settings}

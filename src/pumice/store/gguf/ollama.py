"""Reads the GGUF files of Ollama's own converter as if llama.cpp's had written them.

They keep a model's other parts in the same file, and name or leave out some settings in their own
way. Ollama lists these differences in `llama/compat` of ollama/ollama (fb307609).
"""

from dataclasses import replace
from typing import Any

from pumice.store.gguf.checkpoint import EMBEDDING
from pumice.store.gguf.header import Header
from pumice.store.settings import Settings

_OTHER_PARTS = ("v.", "mm.", "mtp.")
_RENAMED = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
_GEMMA_TEMPLATE = (
    "{{ bos_token }}{% for message in messages if message.role in ('user', 'assistant') %}"
    "<start_of_turn>{{ message.role | replace('assistant', 'model') }}\n"
    "{{ message.content | trim }}<end_of_turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
_GEMMA_1B_LAYERS, _GEMMA_LONG_CONTEXT = 26, 131072


def as_llama_cpp_s(header: Header) -> Header:
    """A file of llama.cpp's stays as it is."""
    architecture = header.metadata.word("general.architecture")
    own, values = header.under(architecture), dict(header.metadata.values)
    tensors = {
        f"{name}.bias" if name.endswith(".ssm_dt") else name: entry
        for name, entry in header.tensors.items()
        if not name.startswith(_OTHER_PARTS)
    }
    changes = {new: own.values[old] for old, new in _RENAMED.items() if old in own}
    has_others = len(tensors) < len(header.tensors)
    if architecture == "gemma3" and (changes or has_others) and EMBEDDING in tensors:
        changes = _gemma3_settings(own) | changes
        rows, tokens = tensors[EMBEDDING].shape[0], values.get("tokenizer.ggml.tokens")
        values["tokenizer.ggml.tokens"] = tokens[:rows] if isinstance(tokens, list) else tokens
        values.setdefault("tokenizer.ggml.add_space_prefix", False)
        values.setdefault("tokenizer.chat_template", _GEMMA_TEMPLATE)
    if architecture == "mistral3" and values.get("tokenizer.ggml.pre", "default") == "default":
        values["tokenizer.ggml.pre"] = "tekken"
    if architecture == "qwen35moe":  # it has no dense MLP, whose size may be written as 0
        changes["feed_forward_length"] = None
    values |= {f"{architecture}.{key}": value for key, value in changes.items()}
    return replace(header, metadata=Settings(values, header.metadata.source), tensors=tensors)


def _gemma3_settings(own: Settings) -> dict[str, Any]:
    """The published models' values. The 1B model's file has a soft cap, though it has none."""
    usual: dict[str, Any] = {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6}
    if own.count("context_length") >= _GEMMA_LONG_CONTEXT:
        usual |= {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
    missing = {key: value for key, value in usual.items() if key not in own}
    is_1b = own.count("block_count") == _GEMMA_1B_LAYERS
    return missing | ({"final_logit_softcapping": None} if is_1b else {})

"""Tiny GGUF files, written by the gguf package from a folder.

`test_gguf_llama_cpp.py` makes the same checks on what llama.cpp's own converter writes.
"""

import json

import gguf
import numpy as np
from safetensors.numpy import load_file

Type = gguf.GGMLQuantizationType
ARCHITECTURES = {"qwen3_5_text": "qwen35", "gemma3_text": "gemma3", "ministral3": "mistral3"}


def read_folder(folder):
    """The metadata and the float tensors of the folder's GGUF file, both by llama.cpp's names."""
    config = json.loads((folder / "config.json").read_text())
    architecture = ARCHITECTURES.get(config["model_type"], config["model_type"])
    rope = config["rope_parameters"]
    own = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": config["head_dim"],
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "rope.freq_base": rope.get("rope_theta") and float(rope["rope_theta"]),
        "rope.dimension_count": int(config["head_dim"] * rope.get("partial_rotary_factor", 1)),
    }
    if architecture == "qwen35":
        heads = config["linear_num_value_heads"]
        own |= {
            "ssm.conv_kernel": config["linear_conv_kernel_dim"],
            "ssm.state_size": config["linear_key_head_dim"],
            "ssm.group_count": config["linear_num_key_heads"],
            "ssm.time_step_rank": heads,
            "ssm.inner_size": heads * config["linear_value_head_dim"],
            "attention.recurrent_layers": [k == "linear_attention" for k in config["layer_types"]],
        }
    metadata = {f"{architecture}.{key}": value for key, value in own.items()}
    metadata |= {"general.architecture": architecture, **_tokenizer(folder, config["vocab_size"])}
    kind = next(each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(kind, config["num_hidden_layers"]), {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        stored = names.get_name(name.replace("dt_bias", "dt_proj.bias"), (".weight", ".bias"))
        tensors[stored] = _converted(architecture, config, name, tensor)
    return metadata, tensors


def _tokenizer(folder, size):
    source = json.loads((folder / "tokenizer.json").read_text())
    tokens = sorted(source["model"]["vocab"], key=source["model"]["vocab"].get)
    special = [token["content"] for token in source["added_tokens"]]
    types = [3 if token in special else 1 for token in tokens] + [5] * (size - len(tokens))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    values = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": tokens + [f"[PAD{id}]" for id in range(len(tokens), size)],
        "token_type": types,
        "merges": [" ".join(merge) for merge in source["model"]["merges"]],
        "bos_token_id": tokens.index(settings["bos_token"]),
        "eos_token_id": tokens.index(settings["eos_token"]),
        "add_bos_token": True,
    }
    values = {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    return values | {"tokenizer.chat_template": settings["chat_template"]}


def _converted(architecture, config, name, tensor):
    if architecture in ("llama", "mistral3") and ("q_proj" in name or "k_proj" in name):
        halves = np.split(tensor.reshape(-1, config["head_dim"], *tensor.shape[1:]), 2, axis=1)
        return np.stack(halves, axis=2).reshape(tensor.shape)
    if architecture not in ("qwen35", "gemma3"):
        return tensor
    if "linear_attn" not in name:
        return tensor + 1 if name.endswith("norm.weight") else tensor
    if "norm" in name:
        return tensor
    heads, key_heads = config["linear_num_value_heads"], config["linear_num_key_heads"]
    tensor = -np.exp(tensor) if "A_log" in name else tensor.squeeze()
    tensor = tensor.T if "out_proj" in name else tensor
    keys = 2 * key_heads * config["linear_key_head_dim"] * ("qkv" in name or "conv" in name)
    each = np.split(tensor[keys:], heads)
    order = sorted(range(heads), key=lambda head: head % (heads // key_heads))
    tensor = np.concatenate([tensor[:keys], *(each[head] for head in order)])
    return tensor.T if "out_proj" in name else tensor


def write(path, metadata, tensors, kind=Type.F32, **options):
    """Matrices become blocks of `kind`, unless they are given as (bytes, type). Returns `path`."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if key != "general.architecture" and value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if not isinstance(tensor, tuple):
            own = kind if tensor.ndim == 2 and "conv" not in name else Type.F32
            tensor = gguf.quantize(np.ascontiguousarray(tensor), own), own
        writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path

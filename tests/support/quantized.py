"""Rounds a tiny model's folder, and stores it as each quantising tool does.

`test_quantized_makers.py` holds these writers to the tools' own packages.
"""

from typing import NamedTuple

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

from support.models import edit_json


class Rounded(NamedTuple):
    """Codes and zero points are unsigned. Matrices are [outputs, inputs or groups]."""

    codes: np.ndarray
    scales: np.ndarray
    zeros: np.ndarray
    groups: np.ndarray

    def values(self):
        return (self.codes - self.zeros[:, self.groups]) * self.scales[:, self.groups].astype("f")


def rounded(weight, bits, size, symmetric, shuffled):
    rng, k, half = np.random.default_rng(0), weight.shape[1], 2 ** (bits - 1)
    groups = np.arange(k) // (size if size > 0 else k)
    groups = rng.permutation(groups) if shuffled else groups
    largest = [np.abs(weight[:, groups == group]).max(1) for group in range(groups.max() + 1)]
    scales = (np.stack(largest, 1) / (half - 0.5)).astype(np.float16)
    zeros = np.full(scales.shape, half) if symmetric else rng.integers(1, 2 * half, scales.shape)
    codes = np.rint(weight / scales[:, groups]).astype(int) + zeros[:, groups]
    return Rounded(codes.clip(0, 2 * half - 1), scales, zeros, groups)


def packed(fields, bits):
    """Each row as one long number, lowest field first, in 32-bit words."""
    size = -(-fields.shape[1] * bits // 32) * 4
    rows = (sum(int(field) << bits * at for at, field in enumerate(row)) for row in fields)
    return np.stack([np.frombuffer(row.to_bytes(size, "little"), np.int32) for row in rows])


def gptq(bits=4, size=32, symmetric=True, shuffled=False, version="gptq"):
    def store(weight):
        matrix = rounded(weight, bits, size, symmetric, shuffled)
        return matrix.values(), {
            "qweight": packed(matrix.codes, bits).T,
            "qzeros": packed(matrix.zeros.T - (version == "gptq"), bits),
            "scales": matrix.scales.T,
            "g_idx": matrix.groups.astype(np.int32),
        }

    settings = {"bits": bits, "group_size": size, "sym": symmetric, "desc_act": shuffled}
    return store, settings | {"quant_method": "gptq", "checkpoint_format": version}


def awq(size=32):
    def words(fields):
        mixed = fields.T.reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]]
        return packed(mixed.reshape(fields.T.shape), 4)

    def store(weight):
        codes, scales, zeros, _ = matrix = rounded(weight, 4, size, False, False)
        return matrix.values(), {
            "qweight": words(codes),
            "qzeros": words(zeros),
            "scales": scales.T,
        }

    return store, {"quant_method": "awq", "bits": 4, "group_size": size, "version": "gemm"}


def compressed(bits=4, size=-1, symmetric=True, shuffled=False, form="pack-quantized"):
    def store(weight):
        matrix = rounded(weight, bits, size, symmetric, shuffled)
        tensors = {"weight_scale": matrix.scales.astype("f")}
        if form == "pack-quantized":
            tensors["weight_packed"] = packed(matrix.codes, bits)
            tensors["weight_shape"] = np.array(weight.shape)
            zeros = packed(matrix.zeros.T, bits).T
        else:
            tensors["weight"] = (matrix.codes - 2 ** (bits - 1)).astype(np.int8)
            zeros = (matrix.zeros - 2 ** (bits - 1)).astype(np.int8)
        tensors |= {} if symmetric else {"weight_zero_point": zeros}
        tensors |= {"weight_g_idx": matrix.groups.astype(np.int32)} if shuffled else {}
        return matrix.values(), tensors

    strategy = {"strategy": "group", "group_size": size} if size > 0 else {"strategy": "channel"}
    weights = {"num_bits": bits, "type": "int", "symmetric": symmetric, **strategy}
    return store, {
        "quant_method": "compressed-tensors",
        "format": form,
        "quantization_status": "compressed",
        "config_groups": {
            "group_0": {
                "targets": ["Linear"],
                "weights": weights,
                "format": form,
                "input_activations": None,
            }
        },
        "ignore": ["lm_head"],
    }


def fp8(block=(32, 16)):
    """Without a block, there is one scale for the matrix."""

    def store(weight):
        shape = -(-np.array(weight.shape) // (block or weight.shape))
        grid = np.random.default_rng(0).uniform(0.005, 0.02, shape).astype("f")
        scales = np.kron(grid, np.ones(block or weight.shape, "f"))[tuple(map(slice, weight.shape))]
        codes = (weight / scales).astype(ml_dtypes.float8_e4m3fn)
        one = (
            {"weight_scale": grid.reshape(()), "input_scale": np.ones((), "f")} if not block else 0
        )
        return codes.astype("f") * scales, {"weight": codes, **(one or {"weight_scale_inv": grid})}

    return store, {"quant_method": "fp8", "weight_block_size": block}


def quantize(folder, method, change=lambda tensors: None, only="_proj.weight"):
    """Rewrites the folder. Returns the values of its rounded matrices, by pumice's names."""
    store, settings = method
    tensors, expected = load_file(folder / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith(only)]:
        expected[name.removeprefix("model.")], parts = store(tensors.pop(name))
        tensors |= {name.removesuffix("weight") + part: each for part, each in parts.items()}
    change(tensors)
    tensors = {name: each.copy(order="C") for name, each in tensors.items()}
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", quantization_config=settings)
    return expected

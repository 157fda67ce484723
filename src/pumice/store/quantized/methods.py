"""How each quantising tool lays a matrix out. Here it has N outputs and K inputs.

The layouts are those of GPTQModel and AutoGPTQ, AutoAWQ, compressed-tensors and transformers' FP8.
Tools may give each layer its own width and group size, so those are taken from the tensors' shapes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pumice.host.types import Array
from pumice.store.quantized.matrix import FLOATS, FP8, Matrix, Module, Stored, unpack
from pumice.store.settings import Settings


def _gptq(module: Module, settings: Settings) -> Stored:
    """Codes are packed along K and zero points along N, and both are stored transposed."""
    n, k = module.shape
    bits, rest = divmod(32 * module.expect("qweight", ["I32"], None, n)[0], k)
    if rest or bits not in (2, 3, 4, 8):
        raise module.misshapen("qweight")
    count = module.expect("scales", FLOATS, None, n)[0]
    module.expect("qzeros", ["I32"], count, -(-n * bits // 32))
    if settings.flag("desc_act") and count > 1:
        module.expect("g_idx", ["I32"], k)
    groups = module.groups("g_idx", count, [settings.count("group_size", -1, least=-1)])
    less_one = settings.word("checkpoint_format", settings.word("format", "gptq")) == "gptq"

    def zeros() -> Array:
        """The first version stores each less one. GPTQModel subtracts from whole words at once."""
        words, half = module.read("qzeros"), 2 ** (bits - 1)
        if less_one and bits == 3:
            return np.asarray((unpack(words, bits, n).T + 1 + half) % (2 * half) - half)
        ones = np.uint32(less_one * 0xFFFFFFFF // (2**bits - 1))
        return unpack(words + ones, bits, n).T

    def read() -> Matrix:
        codes, scales = unpack(module.read("qweight").T, bits, k), module.read("scales").T
        return Matrix(codes, scales.astype(np.float32), zeros(), groups())

    return Stored(bits, count, zeros, read)


def _awq(module: Module, settings: Settings) -> Stored:
    """A word holds the codes of eight outputs: those of the even ones, then those of the odd."""
    n, k = module.shape
    module.expect("qweight", ["I32"], k, -(-n // 8))
    count = module.expect("scales", FLOATS, None, n)[0]
    module.expect("qzeros", ["I32"], count, -(-n // 8))
    size = module.runs(k, count, [settings.count("group_size", -1, least=-1)])

    def fields(part: str) -> Array:
        words = module.read(part)
        stored = unpack(words, 4, 8 * words.shape[1]).reshape(len(words), -1, 2, 4)
        return stored.transpose(1, 3, 2, 0).reshape(-1, len(words))[:n]

    def read() -> Matrix:
        scales = module.read("scales").T.astype(np.float32)
        return Matrix(fields("qweight"), scales, fields("qzeros"), np.arange(k) // size)

    return Stored(4, count, lambda: fields("qzeros"), read)


def _compressed(module: Module, settings: Settings) -> Stored:
    """Codes are packed along K, or are a plain int8 or FP8 `weight`."""
    (n, k), schemes = module.shape, _schemes(settings)
    blocks = [block for each in schemes if (block := _block(each, "block_structure"))]
    sizes = [each.count("group_size", -1, least=-1) for each in schemes]
    widths = {each.count("num_bits", 8) for each in schemes}
    if "weight_packed" not in module.entries:
        module.expect("weight", ["I8", *FP8], n, k)
        bits = min(max(widths, default=8), 8) if module.entries["weight"].dtype == "I8" else None
        return _scaled(module, "weight_scale", bits, blocks, sizes, lambda: module.read("weight"))
    words = module.expect("weight_packed", ["I32"], n, None)[1]
    fitting = [bits for bits in widths if bits <= 8 and -(-k * bits // 32) == words]
    if len(fitting) != 1:
        raise module.misshapen("weight_packed")
    module.known.add("weight_shape")

    def codes() -> Array:
        return unpack(module.read("weight_packed"), fitting[0], k)

    stored = _scaled(module, "weight_scale", fitting[0], blocks, sizes, codes)
    if "weight_zero_point" not in module.entries and not any(
        each.flag("symmetric", True) for each in schemes
    ):
        raise module.refusal("lacks its 'weight_zero_point'")
    return stored


def _fp8(module: Module, settings: Settings) -> Stored:
    """Despite its name, `weight_scale_inv` is what the codes are multiplied by."""
    module.expect("weight", FP8, *module.shape)
    part = "weight_scale_inv" if "weight_scale_inv" in module.entries else "weight_scale"
    block = _block(settings, "weight_block_size")
    return _scaled(module, part, None, [block] if block else [], [], lambda: module.read("weight"))


def _scaled(
    module: Module,
    part: str,
    bits: int | None,
    blocks: list[list[int]],
    sizes: list[int],
    codes: Callable[[], Array],
) -> Stored:
    """`part` has one scale for the matrix, or one for each output, group of inputs or block."""
    n = module.shape[0]
    if len(shape := module.expect(part, FLOATS)) > 2:
        raise module.misshapen(part)
    rows, count = (*shape, 1, 1)[:2]
    height = module.runs(n, rows, [block[0] for block in blocks])
    groups = module.groups("weight_g_idx", count, [*sizes, *(block[1] for block in blocks)])
    points = module.entries.get("weight_zero_point")
    packed = bits if points and points.dtype == "I32" and "weight_packed" in module.entries else 0
    if packed:  # along N
        module.expect("weight_zero_point", ["I32"], -(-rows * packed // 32), count)
    elif points and module.expect("weight_zero_point", ["I8", *FP8]) != shape:
        raise module.misshapen("weight_zero_point")

    def spread(grid: Array) -> Array:
        return grid.reshape(rows, count)[np.arange(n) // height]

    def zeros() -> Array:
        if not points:
            return np.zeros((n, count), np.int8)
        stored = module.read("weight_zero_point")
        return spread(unpack(stored.T, packed, rows).T if packed else stored.astype(np.float32))

    def read() -> Matrix:
        return Matrix(codes(), spread(module.read(part).astype(np.float32)), zeros(), groups())

    return Stored(bits, count, zeros, read)


def _schemes(settings: Settings) -> list[Settings]:
    """How each group of layers has its weights rounded."""
    groups = settings.section("config_groups")
    schemes = (groups.section(name).section("weights") for name in groups.values)
    return [scheme for scheme in schemes if scheme.values]


def rounds_activations(settings: Settings) -> bool:
    """Whether the model was prepared to have its activations rounded to integers."""
    groups = settings.section("config_groups")
    inputs = (groups.section(name).section("input_activations") for name in groups.values)
    return any(each.values and each.word("type", "int") == "int" for each in inputs)


def _block(settings: Settings, key: str) -> list[int]:
    if len(block := settings.items(key, int)) not in (0, 2):
        raise settings.refusal(f"'{key}' must be a height and a width.")
    return block


class Method(NamedTuple):
    title: str
    open: Callable[[Module, Settings], Stored]
    allowed: dict[str, tuple[Any, ...]]
    """Settings that may have only these values. Others mean another layout, or work at run time."""


_GPTQ_FORMATS = ("gptq", "gptq_v2")
_COMPRESSED_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("mixed-precision", "dense"),
)
_METHODS = {
    "gptq": Method(
        "GPTQ",
        _gptq,
        {
            "checkpoint_format": _GPTQ_FORMATS,
            "format": _GPTQ_FORMATS,
            "is_marlin_format": (False,),
            "rotation": (),
        },
    ),
    "awq": Method(
        "AWQ",
        _awq,
        dict.fromkeys(("version", "format", "checkpoint_format"), ("gemm", "GEMM"))
        | {"bits": (4,), "rotation": ()},
    ),
    "compressed-tensors": Method(
        "compressed-tensors",
        _compressed,
        {"format": _COMPRESSED_FORMATS, "transform_config": ({},)},
    ),
    # GPTQModel's FP8 has the same names, but divides by its scales.
    "fp8": Method("FP8", _fp8, {"weight_scale_semantics": ()}),
    "fbgemm_fp8": Method("FP8", _fp8, {}),
}


def method_of(settings: Settings) -> Method:
    """Refuses a `quantization_config` that can't be followed."""
    if (name := settings.word("quant_method", "unnamed")) not in _METHODS:
        raise settings.refusal(
            f"the method '{name:.60}' is not supported, only {', '.join(_METHODS)}. "
            "Use the unquantised model."
        )
    for key, allowed in _METHODS[name].allowed.items():
        if key in settings and settings.values[key] not in allowed:
            raise settings.refusal(
                f"{name} with the {key} {settings.values[key]!r:.60} is not supported. "
                "Use the unquantised model."
            )
    return _METHODS[name]

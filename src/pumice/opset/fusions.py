"""The table of fusions: CPU work that folds into the passes that a matmul makes anyway.

A norm, a SwiGLU gate and a scale for each input happen while A is staged, and a bias or a residual
while sums are gathered. A convolution on the CPU likewise takes in a residual and a clamp, and
attention the norms and rotation of its heads. Each keeps its fp32 arithmetic, so fusing changes no
accuracy.
"""

from collections.abc import Callable
from dataclasses import replace

from pumice.compiler.fuse import FUSIONS, Fusion, Pattern
from pumice.compiler.lower.route import formats_of
from pumice.graph.node import Tensor
from pumice.opset.activations import Relu, Silu
from pumice.opset.arithmetic import Add, Mul
from pumice.opset.attention import Attention, FusedAttention, Rope
from pumice.opset.convolution import Conv2d, FusedConv2d
from pumice.opset.curves import Clip
from pumice.opset.norms import RmsNorm
from pumice.opset.product import FusedMatmul, Matmul


def _with(product: Tensor, eps: float = 0, **operands: Tensor) -> Tensor:
    inputs, settings = {**product.inputs, **operands}, product.op.settings
    op = FusedMatmul(settings["on_chip"], tuple(inputs)[2:], settings.get("eps") or eps)
    return replace(product, op=op, inputs=inputs)


def _is_staged(product: Tensor) -> bool:
    """Whether the CPU goes through A's rows one by one, to scale them."""
    return product.ndim == 2 and bool(formats_of(product)[0].mode)


def _normed(product: Tensor, norm: Tensor, x: Tensor, weight: Tensor) -> Tensor | None:
    a = x.reshape(product.inputs["a"].shape)
    eps = norm.op.settings["eps"]
    return _with(product, eps, a=a, norm_weight=weight) if _is_staged(product) else None


def _gated(product: Tensor, gate: Tensor, up: Tensor, **_: Tensor) -> Tensor | None:
    shape = product.inputs["a"].shape
    fits = _is_staged(product) and gate.size == up.size == product.inputs["a"].size
    return _with(product, a=up.reshape(shape), gate=gate.reshape(shape)) if fits else None


def _alone(product: Tensor, x: Tensor) -> Tensor:
    return _with(product, a=x.reshape(product.inputs["a"].shape))


def _scaled(before: Pattern | str, fuse: Callable[..., Tensor | None]) -> Fusion:
    """A product that rounds its rows, each of which is what `before` gives times a vector."""

    def fuse_both(product: Tensor, scaled: Tensor, scales: Tensor, **rest: Tensor) -> Tensor | None:
        fits = _is_staged(product) and formats_of(product)[0].is_rounded
        fits = fits and scales.shape == product.inputs["a"].shape[-1:]
        fits = fits and next(iter(scaled.inputs.values())).shape == scaled.shape
        fused = fuse(product, **rest) if fits else None
        return None if fused is None else _with(fused, input_scales=scales)

    return Fusion(
        Pattern(Matmul, "product", (Pattern(Mul, "scaled", (before, "scales")),)), fuse_both
    )


def _added(total: Tensor, product: Tensor, term: Tensor) -> Tensor | None:
    name = {total.shape: "addend", total.shape[-1:]: "bias"}.get(term.shape)
    fits = product.ndim == 2 and product.size == total.size and product.inputs["a"].size
    if not name or not fits or {name, "addend"} & set(product.inputs):
        return None
    fused = _with(product, 0, **{name: term if name == "bias" else term.reshape(product.shape)})
    return replace(fused, serial=total.serial).reshape(total.shape)


def _finished(conv: Tensor, last: Tensor, term: Tensor | None = None) -> Tensor | None:
    """`last` adds the term to a convolution, or else clamps it."""
    if conv.op.settings.get("limits") or (term is not None and "addend" in conv.inputs):
        return None
    if conv.shape != last.shape or (term is not None and term.shape != conv.shape):
        return None
    inputs = conv.inputs if term is None else {**conv.inputs, "addend": term}
    given = last.op.settings
    limits = (given.get("low", 0), given.get("high")) if term is None else None
    op = replace(FusedConv2d(**conv.op.settings), fused=tuple(inputs)[2:], limits=limits)
    return replace(conv, op=op, inputs=inputs, serial=last.serial)


def _rotated(attention: Tensor, **found: Tensor) -> Tensor | None:
    """`found` has the nodes that `_heads` names, for the queries and for the keys."""
    norms = {name: found[name] for name in ("q_norm", "k_norm") if name in found}
    epsilons = {found[f"{name}ed"].op.settings["eps"] for name in norms}
    fits = attention.op.resource and len(epsilons) <= 1
    fits = fits and all(found[f"q_{name}"] is found[f"k_{name}"] for name in ("cos", "sin"))
    for name in "qk":
        fits = fits and found[name].shape == attention.inputs[name].shape
        fits = fits and found[name].shape == found[f"{name}_rotated"].shape
    if not fits:
        return None
    fused = norms | {"cos": found["q_cos"], "sin": found["q_sin"]}
    op = FusedAttention(**attention.op.settings, fused=tuple(fused), eps=max(epsilons, default=0))
    inputs = {**attention.inputs, "q": found["q"], "k": found["k"], **fused}
    return replace(attention, op=op, inputs=inputs)


def _heads(is_normed: bool) -> Fusion:
    def rotation(name: str) -> Pattern:
        x = Pattern(RmsNorm, f"{name}_normed", (name, f"{name}_norm")) if is_normed else name
        return Pattern(Rope, f"{name}_rotated", (x, f"{name}_cos", f"{name}_sin"))

    pattern = Pattern(Attention, "attention", (rotation("q"), rotation("k")), anywhere=True)
    return Fusion(pattern, _rotated)


_CONV = Pattern(Conv2d, "conv")
_NORM = Pattern(RmsNorm, "norm", ("x", "weight"))
_SWIGLU = Pattern(Mul, "gated", (Pattern(Silu, "opened", ("gate",)), "up"), commutes=True)

FUSIONS += [
    Fusion(Pattern(Matmul, "product", (_NORM,)), _normed),
    Fusion(Pattern(Matmul, "product", (_SWIGLU,)), _gated),
    _scaled(_NORM, _normed),
    _scaled(_SWIGLU, _gated),
    _scaled("x", _alone),
    Fusion(Pattern(Add, "total", (Pattern(Matmul, "product"), "term"), commutes=True), _added),
    _heads(is_normed=True),
    _heads(is_normed=False),
    Fusion(Pattern(Add, "last", (_CONV, "term"), commutes=True), _finished),
    Fusion(Pattern(Relu, "last", (_CONV,)), _finished),
    Fusion(Pattern(Clip, "last", (_CONV,)), _finished),
]

"""How the CPU presents tensors to a chain. It moves and re-encodes them, and computes no result."""

import math

import numpy as np

from pumice.compiler.builder import Builder
from pumice.compiler.chain.composites import NORM_EXPONENT
from pumice.compiler.chain.forms import held
from pumice.compiler.chain.values import FP16_NORMAL, Bounds, Source
from pumice.compiler.view import View
from pumice.graph.node import Tensor

FP32_MAX = float(np.finfo(np.float32).max)


def bounds(x: Tensor) -> Bounds:
    """What fp16 can hold of a tensor."""
    return Bounds(tiny=0 if x.dtype == np.float16 else FP16_NORMAL)


def matrix(x: Tensor, shape: tuple[int, ...], limits: Bounds | None = None) -> Source:
    """x, broadcast to `shape`, with its leading axes as rows."""

    def make(builder: Builder, view: View) -> View:
        view = builder.reshaped(view, x.shape[-len(shape) :] or (1,)).broadcast(shape)
        return builder.reshaped(view, (math.prod(shape[:-1]), shape[-1]))

    return Source((x,), make, limits or bounds(x))


def prescaled(x: Tensor, last: float) -> Source:
    """x's rows with one more column, each scaled by a power of two."""

    def make(builder: Builder, view: View) -> View:
        view = builder.rows(view, x.shape[-1])
        rows, width = view.shape
        out = builder.temporary((rows, width + 1), np.float32)
        builder.call(
            "prescale",
            x=view.address,
            x_stride=view.strides[0],
            last=last,
            exponent=NORM_EXPONENT,
            out=out.address,
            rows=rows,
            width=width,
        )
        return out

    return Source((x,), make, Bounds(-FP32_MAX, FP32_MAX))


def _split(builder: Builder, x: View, bits: int, out: View) -> None:
    """out[0] is x to so many bits, and out[1] the rest."""
    x = builder.dense(x, np.float32)
    builder.call("split", x=x.address, bits=bits, high=out.at(0), low=out.at(1), count=x.size)


def fp16_part(x: Tensor, part: int) -> Source:
    """Part 0 is x in fp16, and part 1 what that leaves."""

    def make(builder: Builder, view: View) -> View:
        parts = builder.temporary((2, math.prod(x.shape[:-1]), *(x.shape[-1:] or (1,))), np.float32)
        _split(builder, view, np.finfo(np.float16).nmant + 1, parts)
        return parts.index(part)

    return Source((x,), make)


def rope_factors(cos: Tensor, sin: Tensor, heads: int, width: int) -> Source:
    """What `composites.rope` multiplies by, for each head of each token."""
    tokens, half = cos.shape

    def make(builder: Builder, cos: View, sin: View) -> View:
        parts = builder.temporary((4, tokens, half), np.float32)
        _split(builder, cos, 1, parts.index(slice(0, 2)))
        _split(builder, sin, 1, parts.index(slice(2, 4)))
        out = builder.temporary((tokens, 1, width), np.float32)
        builder.copy(held(builder, np.ones((), np.float32)).broadcast(out.shape), out)
        for block in range(8):
            where = (slice(None), 0, slice(block * half, (block + 1) * half))
            builder.copy(parts.index(block % 4), out.index(where))
        return builder.reshaped(out.broadcast((tokens, heads, width)), (tokens * heads, width))

    return Source((cos, sin), make)

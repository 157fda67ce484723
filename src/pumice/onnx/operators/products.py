"""Matrix products, and the recurrent layers that are made of them."""

import math
from typing import Any

from pumice.errors import ModelError
from pumice.graph.node import Tensor, make_node, root
from pumice.host.types import FLOATS
from pumice.onnx.fold import constant, is_known, known
from pumice.onnx.operators.arithmetic import cast, like, multiply
from pumice.onnx.operators.shapes import transpose
from pumice.onnx.operators.table import OPERATORS, Setting, operator
from pumice.opset.activations import sigmoid, tanh
from pumice.opset.convolution import conv2d
from pumice.opset.moves import concat
from pumice.opset.quantized import Dequantize
from pumice.opset.views import Transpose, broadcast


def _int8_kernels(a: Tensor, b: Tensor) -> Tensor | None:
    """For a quantised layer, B as the weight of a 1 x 1 convolution, which can run in int8."""
    is_turned = isinstance(b.op, Transpose) and b.op.axes == (1, 0)
    weight = b.inputs["x"] if is_turned else b
    if b.ndim != 2 or not isinstance(weight.op, Dequantize) or not is_known(weight.inputs["x"]):
        return None
    if not isinstance(root(a).op, Dequantize) or not (is_turned or len(weight.op.scales) == 1):
        return None
    codes = known(weight.inputs["x"])
    return make_node(weight.op, constant((codes if is_turned else codes.T)[..., None, None]))


def product(a: Tensor, b: Tensor, node: Setting, bias: Tensor | None = None) -> Any:
    if a.dtype not in FLOATS:  # no kernel multiplies wide integers, which are rare here
        terms = multiply(a[..., None], b[..., None, :, :])
        return OPERATORS["ReduceSum"](terms, [-2], keepdims=0)
    if (kernels := _int8_kernels(a, b)) is not None and a.size:
        rows = a.size // a.shape[-1]
        image = (
            a.reshape(1, -1, 1, 1) if rows == 1 else a.reshape(1, rows, 1, -1).transpose(0, 3, 1, 2)
        )
        sums = conv2d(image, kernels, bias)
        return (sums if rows == 1 else sums.transpose(0, 2, 3, 1)).reshape(*a.shape[:-1], -1)
    sums = cast(a @ node.packed(b), a.dtype)
    return sums if bias is None else sums + bias


@operator("MatMul")
def matmul(a: Tensor, b: Tensor, *, node: Setting) -> Any:
    if a.dtype not in FLOATS and min(a.ndim, b.ndim) < 2:
        raise ModelError("pumice multiplies integers only as matrices")
    return product(a, b, node)


@operator("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    node: Setting,
) -> Any:
    if a.dtype not in FLOATS:
        raise ModelError(f"pumice's Gemm takes floats, not {a.dtype}")
    is_turned = isinstance(b.op, Transpose) and b.op.axes == (1, 0)
    a, b = a.T if transA else a, b if not transB else b.inputs["x"] if is_turned else b.T
    if alpha == beta == 1 and c is not None and c.shape == b.shape[1:]:
        return product(a, b, node, c)
    sums = product(a, b, node)
    sums = sums if alpha == 1 else sums * alpha
    return sums if c is None or not beta else sums + (c if beta == 1 else c * beta)


def _only(x: Tensor, letters: str, wanted: str) -> tuple[Tensor, str]:
    """Sums over the axes whose letters aren't wanted."""
    gone = [axis for axis, letter in enumerate(letters) if letter not in wanted]
    rest = "".join(letter for letter in letters if letter in wanted)
    return OPERATORS["ReduceSum"](x, gone, keepdims=0) if gone else x, rest


def _arranged(x: Tensor, letters: str, *groups: list[str]) -> Tensor:
    """An axis for each group of letters."""
    ordered = transpose(x, perm=[letters.index(letter) for group in groups for letter in group])
    return ordered.reshape(
        [math.prod(x.shape[letters.index(n)] for n in group) for group in groups]
    )


@operator("Einsum")
def einsum(*operands: Tensor, equation: str, node: Setting) -> Tensor:
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    if "." in equation or any(len(set(term)) < len(term) for term in terms):
        raise ModelError("pumice's Einsum takes no ellipsis, and no letter twice in one term")
    result = (
        result if arrow else "".join(sorted(n for n in given if n != "," and given.count(n) == 1))
    )
    x, letters = _only(operands[0], terms[0], result + "".join(terms[1:]))
    for index, other in enumerate(operands[1:], 1):
        later = result + "".join(terms[index + 1 :])
        other, theirs = _only(other, terms[index], later + letters)
        batch = [n for n in letters if n in theirs and n in later]
        summed = [n for n in letters if n in theirs and n not in later]
        rows, columns = (
            [n for n in letters if n not in theirs],
            [n for n in theirs if n not in letters],
        )
        sizes = dict(zip(letters + theirs, x.shape + other.shape, strict=True))
        a, b = (
            _arranged(x, letters, batch, rows, summed),
            _arranged(other, theirs, batch, summed, columns),
        )
        letters = "".join(batch + rows + columns)
        x = product(a, b, node).reshape([sizes[letter] for letter in letters])
    return transpose(x, perm=[letters.index(letter) for letter in result])


@operator("LSTM")
def long_short_term_memory(
    x: Tensor,
    weights: Tensor,
    recurrences: Tensor,
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    first_hidden: Tensor | None = None,
    first_cell: Tensor | None = None,
    *,
    direction: str = "forward",
    hidden_size: int = 0,
    node: Setting,
) -> list[Tensor]:
    """Its steps are unrolled."""
    if lengths is not None and (known(lengths) != len(x)).any():
        raise ModelError("pumice's LSTM takes sequences of one length")
    size, results = recurrences.shape[-1], []
    nothing = broadcast(like(x, 0), (len(weights), x.shape[1], size))
    for way in range(len(weights)):
        inputs = product(x, weights[way].T, node)
        if biases is not None:
            inputs = inputs + (biases[way, : 4 * size] + biases[way, 4 * size :])
        hidden, cell = ((nothing if s is None else s)[way] for s in (first_hidden, first_cell))
        steps, recurrence = {}, node.packed(recurrences[way].T)
        for step in range(len(x))[:: -1 if way or direction == "reverse" else 1]:
            sums = product(hidden, recurrence, node) + inputs[step]
            enters, leaves, stays = (sigmoid(sums[:, i * size : (i + 1) * size]) for i in range(3))
            cell = stays * cell + enters * tanh(sums[:, 3 * size :])
            steps[step] = hidden = leaves * tanh(cell)
        history = concat([steps[step][None, None] for step in range(len(x))])
        results.append((history, hidden[None], cell[None]))
    return [
        concat(parts, axis)
        for parts, axis in zip(zip(*results, strict=True), (1, 0, 0), strict=True)
    ]

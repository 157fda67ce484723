import numpy as np
import pytest
from support.layouts import random_matrix, views
from support.numbers import error

from pumice.host.call import Call
from pumice.host.types import Precision

pytestmark = pytest.mark.usefixtures("instruction_set")

FLOATS = [Precision.FLOAT32, Precision.FLOAT16, Precision.BFLOAT16]


def floats(shape, seed=0):
    return random_matrix(shape, Precision.FLOAT32, seed)


def convert(x, out):
    fields = {"x": x, "out": out, "rows": x.shape[0], "width": x.shape[1]}
    for name, array in ("x", x), ("out", out):
        fields[f"{name}_type"] = Precision.of(array.dtype)
        fields[f"{name}_row_stride"], fields[f"{name}_column_stride"] = array.strides
    Call("convert", **fields).run()
    return out


@pytest.mark.parametrize(
    ("x_type", "out_type"),
    [(a, b) for a in FLOATS for b in FLOATS] + [(a, a) for a in (Precision.INT4, Precision.INT32)],
)
def test_convert_between_any_strides(x_type, out_type):
    for shape in (83, 101), (2, 4099), (3, 1), (0, 3):
        x = random_matrix(shape, x_type)
        for view in views(x):
            for out in views(np.zeros(shape, out_type.dtype)):
                assert convert(view, out).tobytes() == x.astype(out.dtype).tobytes()


@pytest.mark.parametrize("half", FLOATS[1:])
def test_every_half_converts_and_every_tie_rounds_to_even(half):
    every = np.arange(2**16, dtype=np.uint16).view(half.dtype)[None]
    with np.errstate(all="ignore"):
        wide = convert(every, np.zeros(every.shape, np.float32))
        np.testing.assert_array_equal(wide, every.astype(np.float32))
        tie = 1 << (12 if half == Precision.FLOAT16 else 15)
        near = wide.view(np.uint32) + np.array([[0], [tie - 1], [tie], [tie + 1]], np.uint32)
        x = np.vstack([near.view(np.float32), (wide + np.roll(wide, 1)) / 2])
        result = convert(x, np.zeros(x.shape, half.dtype)).astype(np.float32)
        np.testing.assert_array_equal(result, x.astype(half.dtype).astype(np.float32))


@pytest.mark.parametrize("width", [1, 7, 64, 577])
@pytest.mark.parametrize(("size", "eps"), [(1, 0.01), (1e30, 1e-6), (1e-30, 0)])
@pytest.mark.parametrize("weighted", [False, True])
def test_rms_norm(width, size, eps, weighted):
    x = (floats((50, width + 3)) * np.float32(size))[:, :width]
    weight, out = floats(width, 1) if weighted else None, np.zeros(x.shape, np.float32)
    Call(
        "rms_norm",
        x=x,
        x_stride=x.strides[0],
        weight=weight,
        eps=eps,
        out=out,
        rows=50,
        width=width,
    ).run()
    x = x.astype(np.float64)
    expected = x / np.sqrt((x * x).mean(axis=1, keepdims=True) + eps) * (weight if weighted else 1)
    assert error(out, expected) < 3e-7 < error(out, x)


@pytest.mark.parametrize(("head_dim", "rotary"), [(64, 64), (27, 22), (6, 2)])
def test_rope(head_dim, rotary):
    x, half = floats((5, 4, head_dim))[:, :3], rotary // 2
    cos, sin, out = floats((5, 1, half), 1), floats((5, 1, half), 2), np.zeros(x.shape, np.float32)
    sizes = {"rows": 5, "heads": 3, "head_dim": head_dim, "rotary": rotary}
    Call("rope", x=x, x_stride=x.strides[0], cos=cos, sin=sin, out=out, **sizes).run()
    low, high, rest = np.split(x, [half, rotary], axis=2)
    assert np.array_equal(out, np.dstack([low * cos - high * sin, high * cos + low * sin, rest]))


def swiglu(gate, up):
    out, (rows, width) = np.zeros(gate.shape, np.float32), gate.shape
    Call("swiglu", gate=gate, up=up, stride=gate.strides[0], out=out, rows=rows, width=width).run()
    return out


def test_swiglu():
    gate, up = np.split(30 * floats((60, 2 * 333)), 2, axis=1)
    expected = gate / (1 + np.exp(-gate.astype(np.float64))) * up
    np.testing.assert_allclose(swiglu(gate, up), expected, rtol=5e-7, atol=1e-33)
    assert error(swiglu(up, gate), expected) > 0.1


def test_swiglu_at_the_extremes():
    gate = np.array([[3e38, -3e38, np.inf, np.nan, 0]], np.float32)
    expected = np.array([[3e38, 0, np.inf, np.nan, 0]], np.float32)
    np.testing.assert_array_equal(swiglu(gate, np.ones_like(gate)), expected)

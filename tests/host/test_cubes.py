"""The kernels around the NPU's convolutions, against NumPy."""

import numpy as np
import pytest
from support.raw_windows import cube, windows

from pumice.host.call import Call
from pumice.host.types import Precision

pytestmark = pytest.mark.usefixtures("instruction_set")

TOO_LARGE, TOO_FAINT = 1, 2  # of cubes.c


def planes(*cubes):
    """Each is [surfaces, pixels, atom]."""
    rows = [(x.ctypes.data, Precision.of(x.dtype), 0, x.strides[0], 16) for x in cubes]
    return np.array(rows, np.int64)


def dense_cube(image):
    return np.ascontiguousarray(cube(image))


def staged(x, sweeps, room, **fields):
    dtype = np.int8 if x.dtype == np.int8 else np.float16
    out = dense_cube(np.ones((room, sweeps[0][1], sweeps[1][1]), dtype))
    strides = dict(zip(("step", "line", "pixel"), x.strides, strict=True))
    fields |= {
        "images": 1,
        "channels": len(x),
        "run": len(x),
        "sweeps": np.array(sweeps),
        "room": room,
    }
    call = Call(
        "cube_stage",
        x=x.ctypes.data,
        type=Precision.of(x.dtype),
        out=planes(out),
        **strides,
        **fields,
    )
    call.explain = ArithmeticError
    call.run()
    return out


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32])
def test_staging_unfolds_windows_from_any_strides(dtype):
    x = np.random.default_rng(0).integers(-99, 99, (7, 150, 19)).astype(dtype).transpose(2, 0, 1)
    plain = staged(x, [(7, 7, 1, 1, 1, 0, 1), (150, 150, 1, 1, 1, 0, 1)], 32)
    assert np.array_equal(plain, cube(np.pad(x, [(0, 13), (0, 0), (0, 0)]).astype(plain.dtype)))
    pad = -5 * (dtype is np.int8)
    folded = staged(x[:3], [(7, 4, 2, 2, 1, 1, 1), (150, 75, 3, 2, 2, 2, 1)], 32, pad=pad)
    seen = windows(x[:3], (2, 3), (4, 75), (2, 2), (1, 2), (1, 2), pad).transpose(0, 2, 4, 1, 3)
    expected = np.pad(seen.reshape(18, 4, 75), [(0, 14), (0, 0), (0, 0)])
    assert np.array_equal(folded, cube(expected.astype(folded.dtype)))


@pytest.mark.parametrize(
    ("value", "code"), [(65520, TOO_LARGE), (np.nan, TOO_LARGE), (-1e-9, TOO_FAINT)]
)
def test_staging_judges_the_range(value, code):
    x, sweeps = np.zeros((3, 2, 2), np.float32), [(2, 2, 1, 1, 1, 0, 1)] * 2
    staged(x, sweeps, 32, faint=1e-4)
    x[2, 1, 1] = value
    with pytest.raises(ArithmeticError, match=str(code)):
        staged(x, sweeps, 32, faint=1e-4)


def test_finishing_takes_sums_to_codes(on_any_threads):
    rng, shape = np.random.default_rng(1), (32, 9, 15)
    sums = rng.integers(-500, 500, (2, *shape), np.int32)
    other = rng.integers(-128, 128, shape, np.int8)
    offsets, bias = rng.integers(-99, 99, 32, np.int32), rng.integers(-9, 9, 32).astype(np.float32)
    gains = (rng.integers(1, 5, 32) / 8).astype(np.float32)
    cubes = [dense_cube(image) for image in (*sums, other, np.zeros(shape, np.int8))]
    fields = {"parts": planes(*cubes[:2]), "part_count": 2, "offsets": offsets, "gains": gains}
    fields |= {"bias": bias, "curve": np.array([1, 0.25, 0, -50, 300, 0, 0]), "middle_scale": 2.0}
    fields |= {"middle_zero": -9, "residual": planes(cubes[2]), "residual_scale": 0.5}
    fields |= {"residual_zero": 3, "limits": np.array([1, 1, 0, 0, np.inf, 0, 0]), "out_scale": 4.0}
    fields |= {"out": planes(cubes[3]), "out_zero": -7, "images": 1, "channels": 32, "pixels": 135}

    def finished():
        Call("cube_finish", **fields).run()
        return cubes[3]

    v = ((sums.sum(0).T + offsets) * gains + bias).T
    v = np.clip(np.rint(np.clip(np.where(v < 0, v / 4, v), -50, 300) / 2), -119, 136) * 2
    expected = np.rint(np.maximum(v + (other - 3.0) / 2, 0) / 4) - 7
    assert np.array_equal(finished(), cube(expected.astype(np.int8)))
    on_any_threads(finished)


def test_finishing_gates_floats():
    x = np.random.default_rng(2).normal(0, 20, (16, 5, 5)).astype(np.float16)
    given, out = dense_cube(x), dense_cube(np.zeros(x.shape, np.float32))
    silu = np.array([1, 1, 0, -np.inf, np.inf, 1, 1])
    sizes = {"images": 1, "channels": 16, "pixels": 25, "part_count": 1}
    Call("cube_finish", parts=planes(given), curve=silu, out=planes(out), **sizes).run()
    expected = x / (1 + np.exp(-x.astype(np.float64)))
    np.testing.assert_allclose(out, cube(expected.astype(np.float32)), 1e-5, 1e-30)


def test_finishing_gives_each_channel_its_slope():
    x = np.random.default_rng(3).standard_normal((32, 5, 5), np.float32)
    given, out, slopes = dense_cube(x), dense_cube(0 * x), np.arange(-9, 23, dtype=np.float32)
    sizes = {"images": 1, "channels": 32, "pixels": 25, "part_count": 1}
    Call("cube_finish", parts=planes(given), slopes=slopes, out=planes(out), **sizes).run()
    assert np.array_equal(out, cube(np.where(x < 0, x * slopes[:, None, None], x)))


def test_weights_are_picked_and_padded():
    x, places = np.arange(1, 3000, dtype=np.float32), np.arange(2048, dtype=np.int32)[::-1] - 9
    out = np.ones(2048, np.float16)
    Call("cube_weights", x=x, type=Precision.FLOAT32, places=places, count=2048, out=out).run()
    assert np.array_equal(out, np.where(places < 0, 0, x[places]))

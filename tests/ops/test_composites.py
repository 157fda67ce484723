import numpy as np
import pytest
from support import chains
from support.chains import on_npu, row_error, wide
from support.marks import slow
from support.numbers import random

import pumice
from pumice import ops


def norm_rows(width, dtype):
    """Normal, constant and peaked rows, with an RMS from 1e-2 to 1e3."""
    x = random((48, width))
    x[1::8] = 1
    x[2::8, 3] = 10 * np.sqrt(width)
    x /= np.sqrt((x**2).mean(-1, keepdims=True))
    return (x * np.geomspace(1e-2, 1e3, len(x))[:, None]).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("width", [3, 128, slow(576), 1000, slow(2048), 4096])
def test_rms_norm(npu, within, width, dtype):
    x, weight = norm_rows(max(width, 4), dtype)[:, :width], 1 + random((width,), dtype) / 4
    result = on_npu(npu, lambda x, weight: ops.rms_norm(x, weight, 1e-5), x, weight)
    assert result.dtype == dtype
    within(row_error(result, chains.rms_norm(x, weight, 1e-5)), 1.5e-3)
    assert row_error(result, chains.rms_norm(x, weight, 0)) > 1.5e-3


@pytest.mark.parametrize("width", [50, 4096, 20000])
def test_l2_norm(npu, within, width):
    x = norm_rows(width, np.float32)[::3] * np.geomspace(1e-20, 1e20, 16, dtype="f4")[:, None]
    exact = wide(x) / np.linalg.norm(wide(x), axis=-1, keepdims=True)
    within(row_error(on_npu(npu, lambda x: ops.l2_norm(x, 0), x), exact), 1.5e-3)
    assert not on_npu(npu, ops.l2_norm, np.zeros((2, width), np.float16)).any()


def softmax_rows(width, dtype):
    noise = random((8, width))
    peaked = np.zeros((32, width), np.float32)  # the rest weighs about as much as the peak
    peaked[:, 5] = np.log(width) + np.linspace(-2, 6, len(peaked))
    large = [noise + 1000, noise - 1000, noise * 1e4, noise * 4, noise * 1e-4]
    return np.concatenate([noise, *large, peaked, peaked + noise[0] / 7 - 0.3]).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("width", [7, 64, 1000, slow(4096)])
def test_softmax(npu, within, width, dtype):
    x = softmax_rows(width, dtype)
    result = on_npu(npu, ops.softmax, x, submits=1 if x.nbytes < 1 << 20 else None)  # 512 tasks
    within(np.abs(result - chains.softmax(x)).max(), 2e-3)


def test_softmax_refuses_rows_that_are_too_wide(npu):
    x = random((2, 5000), np.float16)
    with pytest.raises(pumice.PlacementError, match="wider than 4096"):
        on_npu(npu, ops.softmax, x)
    assert np.abs(npu.compile(ops.softmax)(x) - chains.softmax(x)).max() < 1e-5


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize(
    ("shape", "half"), [((1, 4, 64), 32), ((90, 8, 128), 64), ((9, 2, 80), 10)]
)
def test_rope(npu, within, dtype, shape, half):
    x = random(shape, dtype)
    angles = np.outer(np.arange(shape[0]) + 3, 1e4 ** -(np.arange(half) / half))
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    within(row_error(on_npu(npu, ops.rope, x, cos, sin), chains.rope(x, cos, sin)), 1e-3)

"""Multiplies int8 matrices on the NPU, exactly, with the right operand packed once."""

import numpy as np

import pumice

rng = np.random.default_rng(0)
a = rng.integers(-128, 128, (64, 1024), np.int8)
b = rng.integers(-128, 128, (1024, 512), np.int8)

with pumice.open() as npu:
    weight = npu.pack(b)
    c = npu.matmul(a, weight)
    print(npu.describe())
    print(npu.stats)

print("largest error:", np.abs(c - a.astype(np.float64) @ b).max())

"""A SwiGLU feed-forward block as one chain: no intermediate is touched by the CPU."""

import numpy as np

import pumice
from pumice import ops


def ffn(x, gate, up, down):
    return (ops.silu(x @ gate) * (x @ up)) @ down


rng = np.random.default_rng(0)
x = rng.standard_normal((8, 512)).astype(np.float16)
shapes = [(512, 1536), (512, 1536), (1536, 512)]
weights = [(rng.standard_normal(shape) / shape[0] ** 0.5).astype(np.float16) for shape in shapes]

with pumice.open() as npu:
    packed = [npu.pack(weight) for weight in weights]
    fused = npu.compile(ffn, place="npu")
    y = fused(x, *packed)
    print(fused.explain(x, *packed))

gate, up, down = (weight.astype(np.float64) for weight in weights)
exact = (x @ gate / (1 + np.exp(-x @ gate)) * (x @ up)) @ down
print("largest error:", np.abs(y - exact).max() / np.abs(exact).max())

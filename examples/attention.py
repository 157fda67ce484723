"""Causal grouped-query attention: for any scores, and as one chain given a bound on them."""

import numpy as np

import pumice
from pumice import ops


def for_any_scores(q, k, v):
    return ops.attention(q, k, v)


def as_one_chain(q, k, v):
    return ops.attention(q, k, v, bound=6)


rng = np.random.default_rng(0)
q = rng.standard_normal((96, 6, 64)).astype(np.float16)  # tokens, heads, head size
k, v = rng.standard_normal((2, 96, 3, 64)).astype(np.float16)

keys, values = (x.astype(np.float64).repeat(2, axis=1) for x in (k, v))
weights = np.tril(np.exp(np.einsum("qhd,thd->hqt", q, keys) / 8))
exact = np.einsum("hqt,thd->qhd", weights / weights.sum(-1, keepdims=True), values)

with pumice.open() as npu:
    for function in (for_any_scores, as_one_chain):
        attend = npu.compile(function, place="npu")
        print(attend.explain(q, k, v))
        print("largest error:", np.abs(attend(q, k, v) - exact).max() / np.abs(exact).max())

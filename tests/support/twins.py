"""The training kernels' mathematics in NumPy and fp64, and gradients by the complex step."""

import numpy as np

from support.numbers import random


def silu(x):
    return x / (1 + np.exp(-x))


def rms_norm(x, weight, eps):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight


def causal_conv(x, weight):
    taps, tokens = len(weight), x.shape[1]
    padded = np.pad(x, ((0, 0), (taps - 1, 0), (0, 0)))
    return silu(sum(padded[:, tap : tap + tokens] * weight[tap] for tap in range(taps)))


def delta_rule(qkv, g, beta, state, key_heads):
    """A token at a time, as the rule is defined."""
    batch, heads, key_dim, value_dim = state.shape
    q, k, v = np.split(qkv, [key_heads * key_dim, 2 * key_heads * key_dim], axis=-1)
    q, k = (x.reshape(batch, -1, key_heads, 1, key_dim) for x in (q, k))
    q, k = (x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    q, k = (np.repeat(x, heads // key_heads, axis=2) for x in (q, k))
    v, out = v.reshape(batch, -1, heads, 1, value_dim), []
    for t in range(g.shape[1]):
        state = state * np.exp(g[:, t, :, None, None])
        update = beta[:, t, :, None, None] * (v[:, t] - k[:, t] @ state)
        state = state + k[:, t].swapaxes(-1, -2) * update
        out.append((q[:, t] @ state)[:, :, 0] / np.sqrt(key_dim))
    return np.stack(out, axis=1), state


def wide(*arrays):
    return [x.astype(np.float64) for x in arrays]


def gradient_error(loss, inputs, gradients):
    """How far each gradient misses the slope of `loss(*inputs)` along a random direction.

    The slope comes from a complex step, so it is exact. The worst miss is returned, as a share of
    the gradient's length, which is what a slope along such a direction typically is.
    """
    misses = []
    for index, gradient in enumerate(wide(*gradients)):
        moved, direction = wide(*inputs), random(gradient.shape, seed=100 + index)
        moved[index] = moved[index] + 1e-20j * direction.astype(np.float64)
        slope = loss(*moved).imag / 1e-20
        misses.append(abs((gradient * direction).sum() - slope) / np.linalg.norm(gradient))
    return np.max(misses)

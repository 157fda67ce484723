"""Devices with opt-in families enabled, runs that prove where they ran, and fp64 references."""

import math
from dataclasses import replace

import numpy as np

from pumice.compiler.families import FAMILIES


def enable(device, *families):
    """As if the self-test had passed these families, or else all that the driver can have."""
    backend = device._context.backend
    impossible = {"linked"} if backend.target.driver == "rocket" else set()
    passed = backend.target.passed | set(families or FAMILIES) - impossible
    backend.target = replace(backend.target, passed=frozenset(passed))
    return device


def disable(device, *families):
    """As if they had failed it."""
    backend = device._context.backend
    backend.target = replace(backend.target, failed=backend.target.failed | set(families))
    return device


def is_rknpu(device):
    return "rocket" not in device.name


def on_npu(device, function, *arguments, submits=1):
    """Runs a function that must be one chain, with `submits` for each core that it uses.

    Under rknpu, an integer table takes a further one for its load. None allows any number.
    """
    compiled = device.compile(function, place="npu")
    before = device.stats
    result = compiled(*arguments)
    after, explanation = device.stats, compiled.explain(*arguments)
    assert "CPU:" not in explanation and "\n2. " not in explanation, explanation
    assert after.tasks > before.tasks and after.cpu_macs == before.cpu_macs
    if submits:
        cores = (after.submits - before.submits) / (submits if is_rknpu(device) else 1)
        assert f"over {cores:g} core(s)" in explanation, explanation
    return result


def wide(x):
    return np.asarray(x).astype(np.float64)


def row_error(result, reference):
    """The largest difference, each over its row's largest reference value."""
    assert result.shape == reference.shape
    return (np.abs(wide(result) - reference).max(-1) / np.abs(reference).max(-1)).max()


def saturated(x, dtype):
    return np.clip(np.rint(x), np.iinfo(dtype).min, np.iinfo(dtype).max)


def silu(x):
    return wide(x) * (0.5 + 0.5 * np.tanh(wide(x) / 2))


def gelu(x):
    return wide(x) * 0.5 * np.vectorize(math.erfc)(-wide(x) / math.sqrt(2))


def softmax(x):
    powers = np.exp(wide(x) - wide(x).max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def rms_norm(x, weight, eps):
    return wide(x) / np.sqrt((wide(x) ** 2).mean(-1, keepdims=True) + eps) * wide(weight)


def rope(x, cos, sin):
    half = cos.shape[-1]
    low, high, rest = np.split(wide(x), [half, 2 * half], axis=-1)
    cos, sin = wide(cos)[:, None], wide(sin)[:, None]
    return np.concatenate([low * cos - high * sin, high * cos + low * sin, rest], axis=-1)


def scores(q, k, causal):
    """[heads, queries, tokens], with minus infinity for what a query can't see."""
    keys = np.repeat(wide(k), q.shape[1] // k.shape[1], axis=1)
    found = np.einsum("qhd,thd->hqt", wide(q), keys) / math.sqrt(q.shape[2])
    seen = np.tri(len(q), len(k), len(k) - len(q), dtype=bool)
    return np.where(seen, found, -np.inf) if causal else found


def attention(q, k, v, causal):
    values = np.repeat(wide(v), q.shape[1] // v.shape[1], axis=1)
    return np.einsum("hqt,thd->qhd", softmax(scores(q, k, causal)), values)

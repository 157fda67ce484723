"""The backward kernels of RMSNorm and SwiGLU, and cross-entropy."""

import numpy as np
import pytest
from support import twins
from support.numbers import error, random

from pumice.host.call import Call

pytestmark = pytest.mark.usefixtures("instruction_set")


def backward(kernel, inputs, **fields):
    gradients = {f"d_{name}": np.full_like(x, np.nan) for name, x in inputs.items()}
    Call(kernel, **inputs, **gradients, **fields).run()
    return list(gradients.values())


@pytest.mark.parametrize(("rows", "width"), [(1, 3), (33, 64), (300, 203)])
@pytest.mark.parametrize("gated", [False, True])
def test_rms_norm_backward(rows, width, gated, on_any_threads):
    inputs = {"x": random((rows, width)), "weight": random((width,))}
    inputs |= {"gate": 3 * random((rows, width), seed=1)} if gated else {}
    d_out = random((rows, width), seed=2)

    def gradients(eps):
        return backward("rms_norm_backward", inputs, eps=eps, d_out=d_out, rows=rows, width=width)

    def loss(x, weight, *gate):
        return (twins.rms_norm(x, weight, 0.01) * (twins.silu(*gate) if gate else 1) * d_out).sum()

    assert twins.gradient_error(loss, inputs.values(), gradients(0.01)) < 3e-6
    assert twins.gradient_error(loss, inputs.values(), gradients(0.02)) > 1e-4
    on_any_threads(lambda: np.concatenate(gradients(0.01), axis=None))


def test_a_gated_rms_norm():
    x, gate, weight = random((5, 37)), 3 * random((5, 37), seed=1), random((37,))
    out, sizes = np.zeros_like(x), {"rows": 5, "width": 37, "x_stride": x.strides[0]}
    Call("rms_norm", x=x, gate=gate, weight=weight, eps=0.01, out=out, **sizes).run()
    assert error(out, twins.rms_norm(x, weight, 0.01) * twins.silu(gate)) < 1e-6


@pytest.mark.parametrize(("rows", "width", "start"), [(1, 1, 0), (19, 7, 0), (70, 203, 120)])
def test_the_causal_softmax(rows, width, start, on_any_threads):
    x, d_out = 5 * random((3, rows, width)) - 200, random((3, rows, width), seed=1)
    sizes = {"matrices": 3, "rows": rows, "width": width, "start": start}
    seen = np.tri(rows, width, start, bool)

    def twin(x):
        powers = np.exp(x.astype(np.float64)) * seen
        return powers / powers.sum(-1, keepdims=True)

    def both():
        out, d_x = np.full((2, *x.shape), np.nan, np.float32)
        hidden, d_hidden = (np.where(seen, each, np.nan) for each in (x, d_out))
        Call("causal_softmax", x=hidden, out=out, **sizes).run()
        Call("causal_softmax_backward", out=out, d_out=d_hidden, d_x=d_x, **sizes).run()
        return np.stack([out, d_x])

    (out, d_x), odds = both(), twin(x)
    np.testing.assert_allclose(out, odds, rtol=1e-5)
    np.testing.assert_allclose(d_x, odds * (d_out - (odds * d_out).sum(-1)[..., None]), atol=2e-6)
    on_any_threads(both)


@pytest.mark.parametrize("count", [1, 67, 9001])
def test_swiglu_backward(count, on_any_threads):
    inputs = {"gate": 4 * random((count,)), "up": random((count,), seed=1)}
    inputs["gate"][1:3] = (200, -200)[: count - 1]
    d_out = random((count,), seed=2)

    def gradients():
        return backward("swiglu_backward", inputs, d_out=d_out, count=count)

    def loss(gate, up):
        return (twins.silu(gate) * up * d_out).sum()

    assert twins.gradient_error(loss, inputs.values(), gradients()) < 3e-6
    assert twins.gradient_error(loss, inputs.values(), gradients()[::-1]) > 0.01
    on_any_threads(lambda: np.stack(gradients()))


def chunks(logits, labels, size):
    for first in range(0, logits.shape[1], size):
        chunk = logits[:, first : first + size]
        fields = {"logits": chunk, "stride": chunk.strides[0], "labels": labels, "first": first}
        yield fields | {"rows": len(chunk), "columns": chunk.shape[1]}


def scan(logits, labels, weight, size):
    """The picked logit, the log of the others' total, and their softmax times `weight`."""
    rows, width = len(logits), weight.shape[1]
    picked, shrink, top = np.full((3, rows), np.finfo(np.float32).min)
    total, sums = np.zeros(rows), np.zeros((rows, width), np.float32)
    for chunk in chunks(logits.copy(), labels, size):
        Call(
            "cross_entropy_scan", picked=picked, top=top, total=total, shrink=shrink, **chunk
        ).run()
        part = weight[chunk["first"] :][:size]
        x = (chunk["logits"].astype(np.float64) @ part).astype(np.float32)
        Call("cross_entropy_carry", sums=sums, shrink=shrink, x=x, rows=rows, width=width).run()
    return picked, top + np.log(total), sums / total[:, None]


@pytest.mark.parametrize(("columns", "size"), [(5, 1), (1000, 333), (3001, 4096)])
@pytest.mark.parametrize("offset", [0, -300, 300])
def test_cross_entropy(columns, size, offset, on_any_threads):
    logits, weight = 5 * random((12, columns)) + offset, random((columns, 9))
    labels = np.linspace(0, columns - 1, 12).astype(np.int64)
    logits[0, 1] = -np.inf
    is_label = np.arange(columns) == labels[:, None]
    powers = np.exp(logits.astype(np.float64))
    others = np.where(is_label, 0, powers)

    picked, log_others, average = scan(logits, labels, weight, size)
    assert np.array_equal(picked, logits[is_label])
    assert abs(log_others - np.log(others.sum(1))).max() < 1e-6
    assert abs(log_others - np.log(powers.sum(1))).max() > 1e-5
    assert error(average, others @ weight / others.sum(1, keepdims=True)) < 1e-6
    on_any_threads(lambda: np.concatenate(scan(logits, labels, weight, size), axis=None))

    log_total = np.log(powers.sum(1)).astype(np.float32)
    miss = (others.sum(1) / powers.sum(1)).astype(np.float32)
    for chunk in chunks(logits, labels, size):
        Call("cross_entropy_gradient", log_total=log_total, miss=miss, **chunk).run()
    expected = powers / powers.sum(1, keepdims=True) - is_label
    assert error(logits, expected) < (2e-5 if offset else 2e-6)


def test_the_gradient_from_kept_powers(on_any_threads):
    logits = 20 * random((12, 333))
    top, log_total = logits.max(1), logits.max(1) + np.linspace(0, 120, 12, dtype=np.float32)
    labels, miss = np.arange(12) * 40, np.full(12, 0.5, np.float32)
    kept = {"powers": np.exp(logits - top[:, None]), "top": top, "log_total": log_total}

    def gradient():
        (chunk,) = chunks(np.zeros_like(logits), labels, 333)
        Call("cross_entropy_gradient", miss=miss, **kept, **chunk).run()
        return chunk["logits"]

    expected = np.exp(logits.astype(np.float64) - log_total[:, None])
    expected[np.arange(333) == labels[:, None]] = -0.5
    np.testing.assert_allclose(gradient(), expected, rtol=1e-5, atol=2e-38)
    assert abs(gradient()[gradient() != 0]).min() >= np.finfo(np.float32).tiny
    on_any_threads(gradient)


def test_a_nan_logit_shows_in_its_row_alone():
    logits = random((3, 100))
    logits[1, 7] = np.nan
    _, log_others, _ = scan(logits, np.zeros(3, np.int64), random((100, 1)), 64)
    assert np.isnan(log_others).tolist() == [False, True, False]

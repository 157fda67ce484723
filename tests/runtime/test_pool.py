"""Several sequences over one pool of pages, through programs that know none of them."""

import numpy as np
import pytest
from support.numbers import error, random

from pumice import ops
from pumice.compiler.builder import Builder
from pumice.compiler.pages import Entry, Geometry
from pumice.opset.hybrid import DeltaLayer, DeltaShape
from pumice.runtime.device import pool_on

SHAPE = DeltaShape(3, 1, 2, 8, 8)


def layer(x, cache):
    """Attention, and beside it a recurrent layer."""
    rates = np.ones(2, np.float32)
    delta = DeltaLayer(SHAPE, random((3, SHAPE.channels)), rates, rates, cache, 0)
    return ops.attention(x[:, :2], x[:, 2:3], x[:, 3:], cache=cache), delta(x.reshape(len(x), -1))


def runner(device, pages):
    pool = pool_on(device, Geometry(1, 1, 32, SHAPE.state_size))
    pool.grow(pages)
    function = device.compile(lambda x: layer(x, pool[0]))

    def run(rows, *parts):
        """Each part is a sequence's values and its entry. Returns the results of each."""
        pool.point_at([entry for _, entry in parts])
        live = np.concatenate([x[e.start : e.start + e.rows] for x, e in parts])
        padded = np.pad(live, ((0, rows - len(live)), (0, 0), (0, 0)), constant_values=np.nan)
        both = np.concatenate(function(padded), axis=-1)
        return np.split(both, np.cumsum([entry.rows for _, entry in parts]))[:-1]

    return run


def test_a_second_sequence_compiles_nothing_and_meets_no_trace_of_the_first(device, monkeypatch):
    run, first, second = runner(device, 4), random((300, 4, 32)), random((300, 4, 32), seed=1)
    whole = np.concatenate(device.compile(lambda x: layer(x, None))(second), axis=-1)
    run(300, (first * np.float32(1e30), Entry(0, 300, [0, 1])))
    with monkeypatch.context() as patch:
        patch.setattr(Builder, "call", None)
        (fresh,) = run(300, (second, Entry(0, 290, [3, 2])))
        (reused,) = run(300, (second, Entry(0, 290, [1, 0])))
        with pytest.raises(TypeError, match="not callable"):  # the control
            run(8, (second, Entry(0, 8, [0])))
    assert np.array_equal(fresh, reused) and error(fresh, whole[:290]) < 2e-3


def test_each_sequence_of_a_batch_gets_the_bits_that_it_gets_alone(device):
    run, (a, b, c) = runner(device, 4), random((3, 260, 4, 32))
    run(256, (a, Entry(0, 254, [2], after=1)))
    run(256, (b, Entry(0, 30, [0], after=2)))
    prompt, decoded = (c, Entry(0, 9, [3], after=3)), (b, Entry(30, 1, [0], False, 2, 4))
    drafted = (a, Entry(254, 3, [2, 1], False, 1, 5))
    together = run(16, prompt, drafted, decoded)
    steps = [Entry(254 + i, 1, [2, 1][: 1 + i // 2], False, (1, 6, 7)[i], 6 + i) for i in range(3)]
    one_by_one = np.concatenate([run(1, (a, entry))[0] for entry in steps])
    for result, alone in zip(
        together, [*run(16, prompt), one_by_one, *run(1, decoded)], strict=True
    ):
        assert np.array_equal(result, alone)
    assert not np.array_equal(together[2], run(1, (b, decoded[1]._replace(pages=[3])))[0])

    before = device.stats
    assert np.array_equal(run(16, decoded, drafted)[1], one_by_one)
    assert (device.stats.submits, device.stats.bytes_synced) == (
        before.submits,
        before.bytes_synced,
    )


def test_the_npu_takes_one_prompt_in_a_run(npu):
    x = random((4, 4, 32))
    with pytest.raises(ValueError, match="first entry"):
        runner(npu, 2)(8, (x, Entry(0, 4, [0])), (x, Entry(0, 4, [1], after=2)))

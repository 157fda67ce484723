"""The slices that a shape wants, and the certificate of 4-bit weights."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.numbers import random

from pumice.compiler.planner import resident_packing
from pumice.compiler.target import Target
from pumice.compiler.tiles import Tiles
from pumice.graph.formats import FORMATS
from pumice.graph.slices import certified, headroom_used, wanted_slice
from pumice.host.sizes import cut

W4A8, UNROTATED = FORMATS["w4a8"], FORMATS["w4a8-unrotated"]


def test_a_shape_wants_few_slices_and_shallow_ones():
    wanted = {576: 640, 2048: 2048, 2560: 1536, 4096: 2048, 6144: 2048, 9728: 2048}
    assert {depth: wanted_slice(depth) for depth in wanted} == wanted


def test_the_headroom_is_that_of_the_worst_inputs():
    codes = np.random.default_rng(0).integers(-8, 8, (50, 700), np.int8)
    largest = (np.where(codes > 0, 7, -8) * codes).sum(axis=1)
    least = (np.where(codes > 0, -8, 7) * codes).sum(axis=1)
    assert np.array_equal(headroom_used(codes, 768), np.maximum(largest / 32767, least / -32768))


@pytest.mark.parametrize(
    ("value", "slice"), [(2, 2048), (-2, 1536), (3, 1024), (7, 512), (-8, 384)]
)
def test_imported_codes_take_the_deepest_slices_that_pass(value, slice):
    codes = np.zeros((70, 4096), np.int8)
    codes[69] = value
    tiles = Tiles.from_codes(codes, np.ones(70), UNROTATED)
    assert tiles.slice == slice and certified(codes, slice).all()
    zeros = Tiles.from_codes(codes[:9], np.ones(9), UNROTATED)
    assert (zeros.slice, Tiles.joined([zeros, tiles]).slice) == (2048, slice)


def test_codes_past_four_bits_are_refused():
    with pytest.raises(ValueError, match="from -8 to 7"):
        Tiles.from_codes(np.full((1, 32), 8, np.int8), np.ones(1), UNROTATED)


@pytest.mark.parametrize("format", [W4A8, UNROTATED], ids=lambda format: format.name)
def test_rounding_always_passes_the_wanted_slice(format):
    w = random((8, 4096))
    w[0], w[1], w[2], w[3] = 1, np.sign(w[1]), w[2] * 1e-42, w[3] * 1e36
    assert certified(format.quantize(w)[0], 2048).all()


def test_the_clipping_search_beats_plain_rounding():
    w = random((64, 1024))
    steps = np.abs(w).max(axis=1, keepdims=True) / 7
    plain = np.square(np.rint(w / steps) * steps - w).mean()
    assert np.square(W4A8.dequantize(*W4A8.quantize(w)) - w).mean() < 0.6 * plain


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.sampled_from([Target("rknpu"), Target("rocket")]),
    st.integers(1, 12000),
    st.integers(1, 3000),
    st.sampled_from([0, 384, 512, 1024, 1536]),
)
def test_a_packing_cuts_only_inside_certified_slices(target, depth, columns, slice):
    slice = min(slice or 2048, wanted_slice(depth))
    packing = resident_packing(target, (depth, columns), W4A8, slice)
    for part in (part for k, _ in packing.shares for part in cut(k, packing.slice)):
        inside = part.start // slice == (min(part.stop, depth) - 1) // slice
        assert inside or len(part) <= 384

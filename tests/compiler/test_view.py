"""Views do NumPy's address arithmetic."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from pumice.compiler.view import View


def addresses(view):
    return [view.at(*index) for index in np.ndindex(view.shape)]


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.data())
def test_reshape_is_a_view_exactly_when_numpys_is(data):
    base = np.zeros(data.draw(arrays.array_shapes(max_dims=4, max_side=4)), np.float32)
    key = data.draw(st.tuples(*(st.slices(n) for n in base.shape)))
    axes = data.draw(st.permutations(range(base.ndim)))
    array, view = base[key].transpose(axes), View.of(base).index(key).transpose(axes)
    assert addresses(view) == addresses(View.of(array))

    rows = data.draw(st.sampled_from([n for n in range(1, 257) if array.size % n == 0]))
    shape = (rows, 1, array.size // rows)
    reshaped = view.reshape(shape)
    if array.size:
        assert bool(reshaped) == np.shares_memory(array.reshape(shape), base)
    assert not reshaped or addresses(reshaped) == addresses(view)

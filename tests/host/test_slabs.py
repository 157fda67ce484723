import numpy as np

from pumice.host.slabs import Slabs


def test_memory_lasts_as_long_as_any_view_and_spares_its_neighbours():
    slabs = Slabs()
    first, second, large = (slabs.zeros(size) for size in (5000, 9000, 65 << 20))
    assert not (first.any() or second.any() or large[-9:].any())
    first[:], second[:] = 1, 2
    whole, view = np.frombuffer(first.base, np.uint8, 5000), first[100:200].view(np.int16)
    del first
    assert (view == 0x101).all()
    del view
    assert not whole.any() and (second == 2).all()

import numpy as np
import pytest
from support.numbers import error, random

from pumice.host.call import Call
from pumice.opset.experts import Mix, Route

pytestmark = pytest.mark.usefixtures("instruction_set")


def routed(x, router, top, normalises):
    chosen, weights = np.empty((len(x), top), np.int32), np.empty((len(x), top), np.float32)
    sizes = {"rows": len(x), "width": x.shape[1], "experts": len(router), "top": top}
    results = {
        "scores": np.empty((len(x), len(router)), "f4"),
        "chosen": chosen,
        "weights": weights,
    }
    rows = {"x": x, "x_stride": x.strides[0]}
    Call("route", **rows, router=router, normalises=normalises, **sizes, **results).run()
    return chosen, weights


@pytest.mark.parametrize("normalises", [False, True])
@pytest.mark.parametrize(("experts", "top"), [(1, 1), (7, 7), (130, 8)])
def test_route_and_mix(experts, top, normalises, on_any_threads):
    x, router = random((50, 80))[:, 3:], random((experts, 77), seed=1) / 8
    x[9], router[-1] = 0, router[0]
    chosen, weights = routed(x, router, top, normalises)
    expected = Route(top, normalises).reference(x, router)
    assert np.array_equal(chosen, expected[0]) and error(weights, expected[1]) < 1e-5
    on_any_threads(lambda: routed(x, router, top, normalises)[1])

    results, out = random((50 * top, 37)), np.empty((50, 37), np.float32)
    Call("mix", x=results, weights=weights, rows=50, top=top, width=37, out=out).run()
    assert error(out, Mix().reference(results, weights)) < 1e-6


def test_visits_take_every_pair_once_and_steer_a_command():
    chosen, itinerary = np.array([2, -1, 0, 2, 2, 4], np.int32), np.zeros(4, np.int64)
    lists = {"sources": np.zeros(6, "i4"), "places": np.zeros(6, "i4")}
    lists |= {"visits": np.zeros((6, 4), "i8"), "numbers": np.zeros(6, "i8")}
    sizes = {"pairs": 6, "pairs_per_source": 2, "experts": 5, "visit_rows": 2, "least_rows": 2}
    waves = {"wave_sizes": np.array([3, 1]), "wave_kinds": 2, "itinerary": itinerary}
    out = np.ones((6, 3), np.float32)
    Call("plan_visits", chosen=chosen, out=out, columns=3, **lists, **sizes, **waves).run()
    assert lists["visits"][:4].tolist() == [[0, 0, 1, 2], [2, 1, 2, 2], [2, 3, 1, 2], [4, 4, 1, 2]]
    assert lists["places"][:5].tolist() == [2, 0, 3, 4, 5]
    assert lists["sources"][:5].tolist() == [1, 0, 1, 2, 2]
    assert lists["numbers"][: itinerary[1]].tolist() == [0, 1]
    assert out.any(axis=1).tolist() == (chosen >= 0).tolist()

    word = np.array([0x0201_FFFF_FFFF_1110], np.uint64)
    aims = np.array([word.ctypes.data, 0, 0xF000_0000, 0x100, 1])
    for visits, expected in (3, 0x0201_F000_0000_1110), (1, 0x0201_F000_0400_1110):
        Call("aim_wave", itinerary=itinerary, visits=visits, aims=aims, aim_count=1).run()
        assert word[0] == expected

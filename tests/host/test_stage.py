import numpy as np
import pytest
from support import layouts
from support.layouts import COPY, LAYOUTS, QUANTIZE, SCALE, Atoms, random_matrix, table

from pumice.errors import PumiceError
from pumice.host.call import Call
from pumice.host.types import Precision

pytestmark = pytest.mark.usefixtures("instruction_set")

FLOATS = [Precision.FLOAT32, Precision.FLOAT16, Precision.BFLOAT16]
OUT_TYPES = {SCALE: Precision.FLOAT16, QUANTIZE: Precision.INT8}


def stage(x, out_type, ranges, padded_rows=None, **fields):
    """The pieces, side by side."""
    rows, width = x.shape
    padded_rows = padded_rows or rows
    pieces = [
        Atoms(LAYOUTS[i % 3], padded_rows, count, out_type, first)
        for i, (first, count) in enumerate(ranges)
    ]
    fields |= {"x_type": Precision.of(x.dtype), "out_type": out_type, "padded_rows": padded_rows}
    fields |= {"row_stride": x.strides[0], "column_stride": x.strides[1], "pieces": table(*pieces)}
    fields.setdefault("rotation", 64 if fields.get("mode") == QUANTIZE else 0)
    Call("stage", x=x, rows=rows, width=width, piece_count=len(pieces), **fields).run()
    return np.hstack([piece.read() for piece in pieces])


def encode(x, mode, ranges, padded_rows=None, **fields):
    scales = np.full(len(x), np.nan, np.float32)
    fields |= {"mode": mode, "scales": scales, "measure": 1}
    return stage(x, OUT_TYPES[mode], ranges, padded_rows, **fields), scales


@pytest.mark.parametrize(
    ("x_type", "out_type"),
    [(a, b) for a in FLOATS for b in FLOATS]
    + [(a, a) for a in (Precision.INT4, Precision.INT8, Precision.INT16)]
    + [(Precision.INT4, Precision.INT8)],
)
def test_copy_casts_and_pads(x_type, out_type):
    x = random_matrix((67, 101), x_type)
    expected = layouts.padded(x.astype(np.float32).astype(out_type.dtype), (72, 160))
    for view in layouts.views(x):
        result = stage(view, out_type, [(0, 32), (32, 64), (96, 32), (128, 32)], 72)
        assert result.tobytes() == layouts.device_bytes(expected).tobytes()


@pytest.mark.parametrize("mode", [SCALE, QUANTIZE])
@pytest.mark.parametrize("x_type", FLOATS)
def test_rows_are_measured_and_encoded(x_type, mode):
    x = random_matrix((21, 139), x_type)
    for view in layouts.views(x):
        result, scales = encode(view, mode, [(0, 96), (96, 32), (128, 128)], 24)
        np.testing.assert_allclose(scales, layouts.scales_of(x, mode), rtol=1e-6)
        assert layouts.is_encoding(result, x, mode)
    assert not layouts.is_encoding(result, x[:, ::-1], mode)


@pytest.mark.parametrize("mode", [SCALE, QUANTIZE])
def test_a_range_is_the_same_as_that_part_of_the_whole(mode):
    x = random_matrix((5, 300), Precision.FLOAT32)
    whole, scales = encode(x, mode, [(0, 320)])
    twice = np.tile(whole[:, 96:160], 2)
    assert np.array_equal(encode(x, mode, [(96, 64)] * 2)[0], twice)
    x[:, :64] = x[:, 192:] = np.nan
    assert np.array_equal(
        stage(x, OUT_TYPES[mode], [(96, 64)] * 2, mode=mode, scales=scales), twice
    )


def test_scaling_covers_the_range_of_floats():
    sizes = np.array([[5e37], [1e-30], [1e-38], [1e-43], [1]], np.float32)
    x = random_matrix((5, 32), Precision.FLOAT32) * sizes
    x[4, :3] = np.inf, -np.inf, np.nan
    result, scales = encode(x, SCALE, [(0, 32)])
    assert np.array_equal(scales, layouts.scales_of(x, SCALE))
    assert layouts.is_encoding(result, x, SCALE)


def test_quantising_shows_what_is_not_finite():
    x = np.zeros((4, 130), np.float32)
    x[:, 129] = np.inf, np.nan, 0, 1e-44
    result, scales = encode(x, QUANTIZE, [(0, 192)])
    assert np.isnan(scales[:2]).all() and np.isfinite(scales[2:]).all()
    assert not result.any()


def test_quantising_rounds_ties_to_even():
    levels = np.zeros((1, 64))
    levels[0, :5] = 127, 0.5, 1.5, 2.5, -2.5
    result, _ = encode(layouts.rotated(levels).astype(np.float32), QUANTIZE, [(0, 64)])
    assert list(result[0, :5]) == [127, 0, 2, 2, -2]


@pytest.mark.parametrize("first", [0, 64])
def test_prologues_have_the_bits_of_their_kernels(first):
    x, gate, weight = (random_matrix((19, 107), Precision.FLOAT32, seed) for seed in range(3))
    normal, gated = np.empty_like(x), np.empty_like(x)
    Call(
        "rms_norm", x=x, x_stride=428, weight=weight, eps=0.1, out=normal, rows=19, width=107
    ).run()
    Call("swiglu", gate=gate, up=x, stride=428, out=gated, rows=19, width=107).run()
    for view, gate_view in zip(layouts.views(x), layouts.views(gate), strict=True):
        for y, fields in (
            (normal, {"norm_weight": weight, "eps": 0.1}),
            (gated, {"gate": gate_view}),
        ):
            result = stage(view, Precision.FLOAT32, [(first, 32)], **fields)
            assert np.array_equal(result, y[:, first : first + 32])
            result = encode(view, QUANTIZE, [(first, 64)], **fields)[0]
            assert np.array_equal(result, encode(y, QUANTIZE, [(first, 64)])[0])


def test_threads_do_not_change_the_features(on_any_threads):
    x = random_matrix((150, 250), Precision.FLOAT32)
    on_any_threads(lambda: encode(x, QUANTIZE, [(0, 128), (128, 128)], 152)[0])


@pytest.mark.parametrize(("mode", "out_type"), [(COPY, Precision.INT8), (SCALE, Precision.FLOAT16)])
def test_a_cast_to_integers_or_missing_scales_are_refused(mode, out_type):
    with pytest.raises(PumiceError, match="Invalid argument"):
        stage(np.ones((1, 32), np.float32), out_type, [(0, 32)], mode=mode)

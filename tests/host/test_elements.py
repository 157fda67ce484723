"""The kernels that take elements of any type, against NumPy."""

import itertools

import ml_dtypes
import numpy as np
import pytest

from pumice.errors import PumiceError
from pumice.host.call import Call
from pumice.host.types import element_code, named_type, type_name

pytestmark = pytest.mark.usefixtures("instruction_set")

WHOLE = ["bool", "int4", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64"]
SPECIAL = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-45, 3e38, 1, 2**24, 2**63]


def sample(shape, name, seed=0):
    """Values from the whole of a type's range, among which its ends and small ones recur."""
    rng = np.random.default_rng(seed)
    if name == "bool":
        return rng.random(shape) < 0.5
    if name == "float32":
        spread, common = 100 * rng.normal(size=shape), rng.choice(SPECIAL, shape)
    else:
        low, high = int(ml_dtypes.iinfo(name).min), int(ml_dtypes.iinfo(name).max)
        spread = rng.integers(low, high, shape)
        common = rng.choice([low, high, high - 1, 0, 1, min(high, 2**24 + 1)], shape)
    return np.where(rng.random(shape) < 0.5, spread, common).astype(name)


def plain(x):
    return x.astype(np.int8) if x.dtype == ml_dtypes.int4 else x


def run(kernel, shape, dtype, **fields):
    out = np.empty(shape, dtype)
    Call(kernel, out=out, **fields).run()
    return out


def broadcast(shape, **operands):
    fields = {"rows": shape[0], "width": shape[1]}
    for name, x in operands.items():
        stride, step = np.broadcast_to(x, shape).strides
        fields |= {name: x, f"{name}_stride": stride, f"{name}_step": step}
    return fields


def test_types_have_codes_and_names():
    types = [np.dtype(name) for name in (*WHOLE, "float16", "bfloat16", "float32")]
    assert len({element_code(dtype) for dtype in types}) == len(types)
    assert [named_type(type_name(dtype)) for dtype in types] == types
    for other in ("float64", "uint64", "complex64", ">i4", "O"):
        for refuses in (element_code, named_type, lambda name: type_name(np.dtype(name))):
            with pytest.raises(TypeError, match="float32"):
                refuses(other)


@pytest.mark.parametrize("name", WHOLE)
def test_convert_copies_views_of_any_type(name):
    x, code = sample((70, 131), name), element_code(name)
    for view, order in itertools.product((x, x.T, x[::-2, 1::3], x[:0]), "CF"):
        out = np.empty((view.shape[0], 2 * view.shape[1]), name, order)[:, ::2]
        fields = {"x_type": code, "out_type": code, "rows": len(view), "width": view.shape[1]}
        for field, array in {"x": view, "out": out}.items():
            fields |= {field: array, f"{field}_row_stride": array.strides[0]}
            fields[f"{field}_column_stride"] = array.strides[1]
        Call("convert", **fields).run()
        assert out.tobytes() == view.tobytes()


def test_cast_elements():
    for name, to in [*itertools.product(WHOLE, [*WHOLE, "float32"]), ("float32", "bool")]:
        x, types = sample(77, name), {"type": element_code(name), "out_type": element_code(to)}
        result = run("cast_elements", 77, to, x=x, count=77, **types)
        assert result.tobytes() == plain(x).astype(to).tobytes(), (name, to)
    with pytest.raises(PumiceError):
        run("cast_elements", 77, np.int8, x=x, type=element_code(x.dtype), count=77)


def take(x, indices):
    outer, length, inner = x.shape
    fields = {"outer": outer, "length": length, "size": inner * x.itemsize, "count": len(indices)}
    fields |= {"indices": indices, "index_type": element_code(indices.dtype)}
    return run("take", (outer, len(indices), inner), x.dtype, x=x, **fields)


@pytest.mark.parametrize("name", WHOLE[1:])
def test_take(name):
    x = sample((3, 7, 5), "int16")
    indices = np.arange(0 if name[0] == "u" else -7, 7).astype(name)
    assert (take(x, indices) == x[:, plain(indices)]).all()
    assert take(x, indices[:0]).size == 0
    limits = ml_dtypes.iinfo(name)
    for wrong in (7, limits.max, *([-8, limits.min] if limits.min else [])):
        with pytest.raises(PumiceError):
            take(x, np.array([0, wrong], name))
    with pytest.raises(PumiceError):
        take(x[:, :0], np.zeros(1, name))


def test_take_shares_its_work(on_any_threads):
    x, indices = sample((3, 50, 600), "int32"), sample(301, "int8") % 50
    on_any_threads(lambda: take(x, indices))
    assert (take(x, indices) == x[:, indices]).all()
    indices[-1] = 50
    with pytest.raises(PumiceError):
        take(x, indices)


@pytest.mark.parametrize(("relation", "twin"), [*enumerate([np.equal, np.less, np.less_equal])])
def test_compare(relation, twin):
    for left, right in itertools.product([*WHOLE, "float32"], repeat=2):
        for shapes in (((19, 37), (37,)), ((19, 1), (19, 37))):
            x, y = sample(shapes[0], left, 1), sample(shapes[1], right, 2)
            fields = {"x_type": element_code(left), "y_type": element_code(right)}
            fields |= broadcast((19, 37), x=x, y=y)
            result = run("compare", (19, 37), np.uint8, relation=relation, **fields)
            assert (result == twin(plain(x), plain(y))).all(), (left, right)


@pytest.mark.parametrize("name", ["bool", "int16", "float32", "int64"])
def test_choose(name):
    for shapes in itertools.permutations([(5, 37), (37,), (5, 1)]):
        mask, x, y = map(sample, shapes, ("uint8", name, name), range(3))
        fields = broadcast((5, 37), mask=mask, x=x, y=y)
        result = run("choose", (5, 37), name, size=x.itemsize, **fields)
        assert result.tobytes() == np.where(mask, x, y).tobytes()


def row_sum(x, dtype, divisor=1):
    fields = {"type": element_code(x.dtype), "out_type": element_code(dtype), "divisor": divisor}
    return run("row_sum", len(x), dtype, x=x, rows=len(x), width=x.shape[1], **fields)


@pytest.mark.parametrize("width", [0, 1, 8, 77])
def test_row_sum(width):
    for name in [*WHOLE, "float32"]:
        x = sample((9, width), name)
        with np.errstate(invalid="ignore"):
            means = plain(x).sum(1, np.float64) / width
        np.testing.assert_allclose(row_sum(x, np.float32, width), np.float32(means), rtol=1e-6)
        for dtype in (np.int32, np.int64) * (name in WHOLE):
            assert (row_sum(x, dtype) == plain(x).sum(1, dtype)).all()


def test_row_sum_keeps_small_terms():
    x = np.float32([[2**30, *[1] * 99, -(2**30)], [3e38, 3e38, *[0] * 98, -3e38]])
    assert (row_sum(x, np.float32) == np.float32([99, 3e38])).all()


@pytest.mark.parametrize("name", ["int8", "int16", "int32", "float32"])
@pytest.mark.parametrize("k", [0, 1, 2, 7, 76, 77])
def test_top_k(name, k):
    x = sample((9, 80), name)[:, :77]
    values, indices = np.empty((9, k), name), np.empty((9, k), np.int32)
    fields = {"x": x, "x_stride": x.strides[0], "type": element_code(name), "rows": 9, "width": 77}
    Call("top_k", k=k, values=values, indices=indices, **fields).run()
    expected = 76 - np.argsort(x[:, ::-1], kind="stable")[:, ::-1][:, :k]
    assert (indices == expected).all()
    assert values.tobytes() == np.take_along_axis(x, expected, 1).tobytes()
    with pytest.raises(PumiceError):
        Call("top_k", k=78, **fields).run()


@pytest.mark.parametrize("eps", [0, 1e-5])
@pytest.mark.parametrize("width", [1, 8, 77])
def test_layer_norm(eps, width):
    rng = np.random.default_rng(0)
    gains = np.array([[1, 1, 1e37, 1e-30, 1e-42, 0, 1, 1]]).T
    means = np.array([[0, 1e6, 2e38, 0, 0, 0.1, np.nan, np.inf]]).T
    x = np.float32(rng.normal(size=(8, 80)) * gains + means)[:, :width]
    weight, bias = rng.normal(size=(2, width)).astype(np.float32)
    with np.errstate(invalid="ignore"):
        centred = x - x.mean(1, np.float64, keepdims=True)
        expected = centred / np.sqrt((centred**2).mean(1, keepdims=True) + eps) * weight + bias
    fields = {"x_stride": x.strides[0], "weight": weight, "bias": bias, "rows": 8, "width": width}
    result = run("layer_norm", x.shape, np.float32, x=x, eps=eps, **fields)
    np.testing.assert_allclose(result, expected, rtol=2e-7, atol=1e-9)

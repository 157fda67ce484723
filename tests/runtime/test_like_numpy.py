"""Device arrays give NumPy's answers. Traced tensors and packed weights do so too, or raise."""

import copy
import operator
import pickle

import numpy as np
import pytest

import pumice
from pumice import ops

COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
VALUES = np.float32([[0, 2, 0], [-1, 0, 3]])
THREES, TWOS = np.full((2, 64), 3, np.int8), np.full((64, 16), 2, np.int8)


@pytest.fixture(scope="module")
def plain():
    with pumice.open("emulator") as device:
        yield device


USES = [
    *(lambda x, f=f: f(x, 0) for f in COMPARISONS),
    *(lambda x, f=f: f(VALUES[::-1], x) for f in COMPARISONS),
    lambda x: x == x[::-1],
    lambda x: (bool(x[0, :1]), bool(x[0, 1:2]), bool(x[0, 0]), float(x[1, 0, ...])),
    lambda x: (2 in x, 5 in x, 3 in x[1], len(x)),
    lambda x: (any(x[0]), all(x[0]), max(x[1]), sum(x[1]), *sorted(x[1])),
    lambda x: [np.array(row) for row in x],
    lambda x: 1 - x * 2 + x / 4,
    lambda x: np.add.reduce(np.exp(-x), axis=1),
    lambda x: np.where(x > 0, x, 7),
    lambda x: np.concatenate([x, VALUES]),
    lambda x: (np.array_equal(x, VALUES), np.array_equal(x, -VALUES), np.allclose(x, x)),
    lambda x: np.transpose(x),
    lambda x: np.divmod(x, 2, out=(x, None))[1],
]


@pytest.mark.parametrize("use", USES)
def test_a_device_array_gives_numpy_s_answer(plain, use):
    ours, numpys = (np.asarray(use(x)) for x in (plain.asarray(VALUES), VALUES.copy()))
    assert ours.dtype == numpys.dtype and np.array_equal(ours, numpys)


@pytest.mark.parametrize(
    ("kind", "use"),
    [(ValueError, bool), (TypeError, hash), (TypeError, lambda x: list(x[0, 0, ...]))],
)
def test_a_device_array_raises_where_numpy_does(plain, kind, use):
    for x in (VALUES, plain.asarray(VALUES)):
        with pytest.raises(kind):
            use(x)


def test_changes_in_place_are_numpy_s_and_reach_the_device(device):
    def change(x):
        same, copied = x, copy.copy(x)
        x += 1
        x[x == 1] = 5
        x[0, 0], x[0, 1] = x[0, 1], x[0, 0]
        assert x is same and np.array_equal(copied, VALUES)
        return x

    identity = np.eye(3, dtype=np.float32)
    assert np.array_equal(change(device.asarray(VALUES)) @ identity, change(VALUES.copy()))


def test_every_spelling_of_a_matmul_runs_on_the_npu(npu):
    x, y, w = npu.asarray(THREES), npu.asarray(TWOS), npu.pack(TWOS)
    results = [THREES @ y, np.matmul(x, y), np.matmul(THREES, w), x @ w]
    results += [np.matmul(x, TWOS, out=npu.empty((2, 16), np.int32)).numpy()]
    assert all(c.dtype == np.int32 and (c == 384).all() for c in results)
    assert npu.stats.npu_macs == len(results) * 2 * 64 * 16


def test_matmul_in_place(plain):
    ones = np.ones((3, 3), np.float32)
    for a in (VALUES.copy(), VALUES[1].astype(np.float64), plain.asarray(VALUES)):
        for b in (plain.asarray(ones), plain.pack(ones)):
            same, expected = a, np.array(a) @ ones
            a @= b
            assert a is same and np.array_equal(a, expected)
    a = THREES.copy()
    with pytest.raises(TypeError, match="don't fit int8"):
        a @= plain.asarray(np.ones((64, 64), np.int8))
    assert (a == 3).all()


@pytest.mark.parametrize(
    "multiply",
    [
        np.matmul,
        getattr(np.linalg, "matmul", np.matmul),
        np.dot,
        lambda a, b: np.inner(a, b.T),
        lambda a, b: np.tensordot(a, b, 1),
        lambda a, b: np.einsum("ik,kj", a, b),
        lambda a, b: np.linalg.multi_dot([a, b]),
        lambda a, b: np.vdot(a[0], b[:, 0]),
    ],
)
@pytest.mark.parametrize(("dtype", "value"), [(np.int8, 3), (np.float16, 100)])
def test_no_product_wraps_or_overflows(plain, multiply, dtype, value):
    a, b = np.full((2, 64), value, dtype), np.full((64, 2), value, dtype)
    assert np.all(multiply(a, plain.asarray(b)) == 64 * value**2)
    with np.errstate(over="ignore"):
        assert not np.any(np.float64(multiply(a, b)) == 64 * value**2)


@pytest.mark.parametrize(
    "use",
    [
        lambda x: 0 in x,
        lambda x: 1 if x[0, 0] == 0 else 2,
        lambda x: np.array_equal(x, VALUES),
        lambda x: np.dot(VALUES.T, x),
        lambda x: np.maximum(VALUES, x),
    ],
)
def test_what_needs_values_raises_on_a_tensor_or_a_weight(plain, use):
    x = plain.asarray(VALUES)
    for call in (
        lambda: plain.compile(lambda x: x + use(x))(VALUES),
        lambda: plain.compile(lambda y: y + use(x))(VALUES),
        lambda: use(plain.pack(VALUES)),
    ):
        with pytest.raises(TypeError, match=r"compar|data|each call|weight|Weight|Tensor"):
            call()


@pytest.mark.parametrize("relation", [*COMPARISONS, operator.sub])
def test_a_weight_is_not_compared(plain, relation):
    for operands in ((plain.pack(VALUES), 0), (VALUES, plain.pack(VALUES))):
        with pytest.raises(TypeError, match=r"[wW]eight"):
            relation(*operands)


def test_a_tensor_changes_in_place_as_numpy_s_does_or_raises(plain):
    def apart(x):
        x = x * 2
        left, right = x[:, :1], x[:, 1:]
        left += right[:, :1]
        left *= left
        return left - x[:, 2:]

    def through_a_view(x):
        row = x[0]
        row += 1
        return x

    def through_a_name(x):
        before = x
        x *= 2
        return x + before.T[0, 0]

    assert np.array_equal(plain.compile(apart)(VALUES), apart(VALUES))
    for function in (through_a_view, through_a_name):
        with pytest.raises(TypeError, match="in place"):
            plain.compile(function)(VALUES)


def test_masks_are_not_added_as_numbers(plain):
    for function in (lambda x: (x > 0) + True, lambda x: (x > 0) + (x > 1)):
        with pytest.raises(TypeError, match="not bool"):
            plain.compile(function)(VALUES)


def test_a_tensor_has_rows(plain):
    assert np.array_equal(plain.compile(lambda x: sum(x) * len(x))(VALUES), sum(VALUES) * 2)
    with pytest.raises(TypeError, match="unsized"):
        plain.compile(lambda x: x + sum(x[0, 0]))(VALUES)


def test_an_optional_argument_may_be_compared_with_none(plain):
    f = plain.compile(lambda x, bias: x if bias in (None, "none") else x + bias)
    assert np.array_equal(f(VALUES, None), VALUES) and np.array_equal(f(VALUES, VALUES), 2 * VALUES)


def test_a_list_of_axes_may_change_after_its_use(plain):
    def function(x):
        axes = [1, 0]
        turned = x.transpose(axes)
        axes.reverse()
        return turned

    assert np.array_equal(plain.compile(function)(VALUES[:, :2]), VALUES[:, :2].T)


def test_handles_are_not_copied_by_halves(plain):
    w = plain.pack(TWOS)
    assert w in [None, plain.pack(TWOS), w] and w in {w}
    for handle in (w, plain.kv_cache(1, 1, 32)):
        with pytest.raises(TypeError, match="copied"):
            copy.copy(handle)
    with pytest.raises(TypeError, match="pickled"):
        pickle.dumps(plain.asarray(VALUES))


def test_hidden_values_of_a_masked_array_are_not_used(plain):
    masked = np.ma.masked_equal(VALUES, 2)
    for use in (
        plain.asarray,
        plain.pack,
        ops.row_max,
        lambda x: plain.compile(lambda: ops.exp(x))(),
    ):
        with pytest.raises(TypeError, match="masked"):
            use(masked)


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x.tolist(),
        lambda x: float(x[0, 1]),
        lambda x: x[1:, 2:].item(),
        lambda x: x.astype(np.int8),
        lambda x: x.T.astype(np.float64),
        lambda x: x[::-1].T.copy().reshape(6),
        lambda x: (x.sum(), x.mean(), x.max(), x.min(), x.argmax(), x.argmin(), x.any(), x.all()),
        lambda x: x.sum(axis=-1, keepdims=True),
        lambda x: (x + 1, x + x, 2 * x, -x),
        lambda x: x[[1, 0], -1],
        lambda x: x[x > 0],
        lambda x: copy.deepcopy(x),
        lambda x: np.from_dlpack(x[:, ::2]),
    ],
)
def test_a_device_array_has_numpy_s_methods(device, use):
    ours, numpys = (np.asarray(use(x)) for x in (device.asarray(VALUES), VALUES.copy()))
    assert ours.dtype == numpys.dtype and np.array_equal(ours, numpys)


def test_a_device_array_prints_its_values(plain):
    assert str(VALUES) in str(plain.asarray(VALUES)) and "float32[2, 3]" in repr(
        plain.zeros((2, 3))
    )
    assert len(repr(plain.zeros((1000, 1000)))) < 500


def test_copies_lie_on_the_device_and_share_nothing(plain):
    x = plain.asarray(VALUES)
    copies = [x.copy(), x.astype(np.float32), copy.deepcopy([x])[0], plain.asarray(x, np.float16)]
    x[...] = 7
    assert all(isinstance(y, pumice.DeviceArray) and np.array_equal(y, VALUES) for y in copies)
    assert x.astype(np.float32, copy=False) is x and plain.asarray(x, np.float32) is x
    assert plain.asarray([1.5, 2], dtype=np.float16).dtype == np.float16
    assert plain.zeros(3).tolist() == [0, 0, 0] and plain.zeros((), bool).dtype == bool


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int8", "int64", "bool"])
def test_pytorch_takes_a_device_array(dtype):
    torch = pytest.importorskip("torch")
    with pumice.open("emulator", strict=True) as npu:
        x = npu.asarray(VALUES, dtype)
        views = [x, x.T, x[::-1], x[:0], x[0, 1, ...]]
        tensors = [take(y) for y in views for take in (torch.from_dlpack, torch.as_tensor)]
        expected = [y.tolist() for y in views for _ in range(2)]
        tensors[0][0, 0] = 0
    del x, views, npu
    assert [tensor.tolist() for tensor in tensors] == expected
    assert {tensor.dtype for tensor in tensors} == {getattr(torch, dtype)}


def test_a_write_through_dlpack_reaches_the_npu(npu):
    x = npu.zeros((2, 64), np.int8)
    shared = np.from_dlpack(x)
    assert not (x @ TWOS).any()
    np.asarray(x)[0] = 3
    assert (shared[0] == 3).all() and (x @ TWOS)[:, 0].tolist() == [384, 0]


def test_a_compiled_function_reads_a_device_array_at_each_call(plain):
    x = plain.asarray(VALUES)
    f = plain.compile(lambda: (1 - x).sum(0) / np.max(x) + (x > 0).astype(np.float32)[[1]][0])
    for values in (VALUES, 1 - VALUES):
        x[...] = values
        assert np.allclose(f(), (1 - values).sum(0) / values.max() + (values > 0)[1])
    with pytest.raises(TypeError, match="each call"):
        plain.compile(lambda y: y + np.asarray(x))(VALUES)


def test_the_package_has_a_version():
    assert pumice.__version__[0].isdigit()

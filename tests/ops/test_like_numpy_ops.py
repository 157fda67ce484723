"""Seeded random cases of the everyday ops. Each gives NumPy's values, or an error with a cure.

A case is a function, NumPy's form of it, and its arguments. It runs traced on NumPy arrays, traced
on device arrays that are passed or closed over, and at once. `PUMICE_TEST_EXAMPLES` scales the run.
"""

import operator
import os
import re
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import pytest

import pumice
from pumice import ops

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

CASES = int(os.environ.get("PUMICE_TEST_EXAMPLES", "300")) // 5
FLOATS = ["float16", "bfloat16", "float32", "float64"]
SIGNED = ["int8", "int16", "int32"]
TYPES = [*FLOATS, *SIGNED, "bool", "uint8", "uint16", "uint32", "int64"]
NARROW = [name for name in TYPES if name != "float64"]
NUMBERS = [0, 1, -3, 2, 127, 300, 2**24 + 1, 2**40, 2**63 - 1, True, 0.1, -0.0, 0.5, 1 - 1e-12]
NUMBERS += [2**24 + 0.5, 1e-50, 1e300, np.inf, -np.inf, np.nan]
SCALARS = [np.float64(0.1), np.float64(1e-50), np.float32(0.1), np.int64(2**40), np.int8(-3)]
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
CURES = re.compile(
    r"cast|astype|requantize|can't hold|range of float32|last axis|in two steps|use ops\.where"
)


class Case(NamedTuple):
    function: Any
    numpys: Any
    arguments: list
    exact: bool = True
    floor: float = 0  # an absolute error that is allowed
    may_refuse: bool = True


def pick(rng, items):
    return items[rng.integers(len(items))]


def some_shape(rng, least=0):
    return tuple(pick(rng, [0, 1, 1, 2, 3, 3, 5, 5, 7, 19]) for _ in range(rng.integers(least, 4)))


def narrower(rng, shape):
    """A shape that broadcasts to this one."""
    return tuple(pick(rng, [1, size, size]) for size in shape[rng.integers(len(shape) + 1) :])


def values(rng, shape, name, special=True):
    """With ties, the ends of the type's range and NaN, and in any layout."""
    if name == "bool":
        x = rng.random(shape) < 0.5
    elif name in FLOATS:
        common = [0, -0.0, 1, 1, 0.1, 0.5, -3, 1 + 1e-12, 1e-50]
        common += [np.nan, np.inf, -np.inf, 6e4] if special and rng.random() < 0.5 else []
        x = np.where(rng.random(shape) < 0.5, rng.normal(0, 4, shape), rng.choice(common, shape))
    else:
        low, high = np.iinfo(name).min, np.iinfo(name).max
        common = rng.choice([low, high, 0, 1, 1, 2, min(high, 2**24 + 1)], shape)
        x = np.where(rng.random(shape) < 0.5, rng.integers(low, high, shape), common)
    x = np.array(x, name, order=pick(rng, "CF"))
    return x[::-1] if x.ndim and rng.random() < 0.3 else x


def two_operands(rng, function, numpys, types, **options):
    shape, name = some_shape(rng), pick(rng, types)
    a, order = values(rng, narrower(rng, shape), name), pick(rng, [1, -1])
    if rng.random() < 0.4:
        number = pick(rng, NUMBERS + SCALARS * (function in COMPARISONS))
        ours, theirs = (lambda a, f=f: f(*(a, number)[::order]) for f in (function, numpys))
        return Case(ours, theirs, [a], **options)
    b = values(rng, shape, pick(rng, [name, name, pick(rng, types)]))
    return Case(function, numpys, [a, b][::order], **options)


def saturating(function):
    """In a compiled function, integers saturate where NumPy's would wrap round."""

    def numpys(*operands):
        dtype = np.asarray(result := function(*operands)).dtype
        if dtype.name not in SIGNED:
            return result
        exact = function(*(np.asarray(x, np.float64) for x in operands))
        return np.clip(exact, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)

    return numpys


def subtraction(rng):
    if rng.random() < 0.25:
        x = values(rng, some_shape(rng), pick(rng, FLOATS + SIGNED))
        return Case(operator.neg, saturating(operator.neg), [x], may_refuse=False)
    numpys = saturating(operator.sub)
    # ml_dtypes doesn't round a Python number to bfloat16 first, as NumPy does for its own types.
    return two_operands(rng, operator.sub, numpys, FLOATS + SIGNED, exact=False, floor=2e-4)


def division(rng):
    types = pick(rng, [["float64"], NARROW, NARROW])  # beside another type, float64 is float32
    return two_operands(rng, operator.truediv, operator.truediv, types, exact=False)


def comparison(rng):
    relation = pick(rng, COMPARISONS)
    types = [name for name in TYPES if name != "bfloat16"]  # ml_dtypes rounds its other operand
    if rng.random() < 0.2:
        x = values(rng, shape := some_shape(rng), pick(rng, types[:-1]))  # NumPy rounds int64
        near = np.nextafter(x.astype(float), x + rng.integers(-1, 2, shape).astype(float))
        function = pick(rng, [lambda x: relation(x, near), lambda x: relation(near, x)])
        return Case(function, function, [x], may_refuse=False)
    return two_operands(rng, relation, relation, types)


def masks(rng):
    def function(a, b):
        return (a & ~b | False) != (True & b)

    shape = some_shape(rng)
    arguments = [values(rng, shape, "bool"), values(rng, narrower(rng, shape), "bool")]
    return Case(function, function, arguments, may_refuse=False)


def where(rng):
    shape, name = some_shape(rng), pick(rng, TYPES)
    arguments = [values(rng, narrower(rng, shape), kind) for kind in ("bool", name, name)]
    numbers = [
        pick(rng, NUMBERS + [np.int64(2**40)] * (name != "bfloat16"))
        for _ in range(rng.integers(3))
    ]
    return Case(
        lambda *arrays: ops.where(*arrays, *numbers),
        lambda *arrays: np.where(*arrays, *numbers),
        arguments[: 3 - len(numbers)],
        exact=not numbers,
        may_refuse=bool(numbers),
    )


def concat(rng):
    shape, name = some_shape(rng), pick(rng, TYPES)
    axis = int(rng.integers(-len(shape) - 1, len(shape) + 1))
    shapes = [
        [rng.integers(4) if at in (axis, axis + len(shape)) else n for at, n in enumerate(shape)]
        for _ in range(rng.integers(1, 4))
    ]
    return Case(
        lambda *parts: ops.concat(parts, axis=axis),
        lambda *parts: np.concatenate(parts, axis=axis),
        [values(rng, one, name) for one in shapes],
        may_refuse=False,
    )


def reduction(rng):
    x = values(rng, some_shape(rng), pick(rng, TYPES))
    axes = [int(one - x.ndim * rng.integers(2)) for one in rng.permutation(x.ndim)]
    axis = pick(rng, [None, tuple(axes[: rng.integers(4)]), *axes, x.ndim + 1])
    name, options = pick(rng, ["sum", "mean", "max"]), {"keepdims": rng.random() < 0.5}
    as_method = rng.random() < 0.7

    def function(x):
        return getattr(x, name)(axis, **options) if as_method else getattr(np, name)(x, axis)

    def numpys(x):
        is_float = x.dtype.name in FLOATS
        return np.asarray(function(x.astype(float))).astype(x.dtype) if is_float else function(x)

    floor = 1e4 if x.dtype == np.int64 and name == "mean" else 1e-12
    return Case(function, numpys, [x], name == "max", floor, may_refuse=name == "max")


def cast(rng):
    x, name = values(rng, some_shape(rng), pick(rng, TYPES)), pick(rng, NARROW)
    return Case(lambda x: x.astype(name), lambda x: x.astype(name), [x], exact=name not in FLOATS)


def activation(rng):
    function, curve = pick(
        rng,
        [
            (ops.relu, lambda x: np.maximum(x, 0)),
            (ops.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
            (ops.tanh, np.tanh),
        ],
    )
    x = values(rng, some_shape(rng), pick(rng, FLOATS + SIGNED * (function is ops.relu)))
    return Case(function, lambda x: curve(x.astype(float)).astype(x.dtype), [x], False, 0, False)


def layer_norm(rng):
    shape, name = some_shape(rng, 1), pick(rng, FLOATS)
    offset = pick(rng, [0, 1e9 if name == "float64" else 1000])
    x = np.asarray(values(rng, shape, name) + offset, name)
    vectors = [values(rng, shape[-1:], name, False) for _ in range(pick(rng, [0, 2]))]

    def numpys(x, weight=1, bias=0):
        wide = x.astype(float)
        unit = (wide - wide.mean(-1, keepdims=True)) / np.sqrt(wide.var(-1, keepdims=True) + 1e-5)
        return (unit * np.float64(weight) + np.float64(bias)).astype(x.dtype)

    def function(x, weight=None, bias=None):
        return ops.layer_norm(x, weight, bias)

    return Case(function, numpys, [x, *vectors], False, 1e-6, False)


def indexing(rng):
    x = values(rng, some_shape(rng, 1), pick(rng, TYPES))
    axis = int(rng.integers(x.ndim))
    reach = x.shape[axis] + pick(rng, [0, 0, 0, 2])
    indices = rng.integers(-reach, max(reach, 1), some_shape(rng)[:2])
    indices = indices.astype(pick(rng, ["int8", "int32", "int64"]))
    if rng.random() < 0.3:
        axis -= x.ndim * int(rng.integers(2))
        functions = (lambda x, i, f=f: f(x, i, axis) for f in (ops.take, np.take))
        return Case(*functions, [x, indices], may_refuse=False)
    others = [pick(rng, [slice(None), slice(None, None, -2), slice(1, None), -1]) for _ in x.shape]
    before, after = others[:axis], others[axis + 1 :]
    before, after = pick(rng, [(before, []), ([...], after), ([None, *before], after)])
    listed = np.atleast_1d(indices).tolist()
    fixed = pick(rng, [None, None, listed, rng.random(x.shape[axis]) < 0.5])

    def function(x, i):
        return x[(*before, i if fixed is None else fixed, *after)]

    return Case(function, function, [x, indices], may_refuse=-1 in before + after)


def top_k(rng):
    x = values(rng, some_shape(rng, 1), pick(rng, FLOATS + SIGNED))
    k = int(rng.integers(x.shape[-1] + 1))

    def numpys(x):
        wide = x.astype(float)
        order = np.lexsort((-np.nan_to_num(wide, nan=0), ~np.isnan(wide)))[..., :k]
        return np.take_along_axis(x, order, -1), order

    return Case(lambda x: ops.top_k(x, k), numpys, [x], may_refuse=not x.shape[-1])


KINDS = [subtraction, division, comparison, masks, where, concat, reduction, cast, activation]
KINDS += [layer_norm, indexing, top_k]
AT_ONCE = [where, concat, activation, layer_norm, top_k, masks, cast, comparison, indexing]


def on_device(device, arguments):
    return [x if x.dtype == np.float64 else device.asarray(x) for x in arguments]


def closed_over(device, function, arguments):
    held = on_device(device, arguments)
    if any(x.dtype == np.float64 for x in held):  # which no device array holds
        return device.compile(function)(*held)
    return device.compile(lambda: function(*held))()


WAYS = {
    "traced": lambda device, f, arguments: device.compile(f)(*arguments),
    "passed": lambda device, f, arguments: device.compile(f)(*on_device(device, arguments)),
    "closed over": closed_over,
    "at once": lambda device, f, arguments: f(*on_device(device, arguments)),
}


def agrees(result, wanted, case):
    result, wanted = np.asarray(result), np.asarray(wanted)
    is_float = result.dtype.name in FLOATS
    if result.shape != wanted.shape:
        return False
    if not is_float and wanted.dtype.name not in FLOATS:
        return result.tolist() == wanted.tolist()
    dtype = result.dtype if is_float else np.dtype(float)
    result, wanted = (x.astype(float).astype(dtype) for x in (result, wanted))
    types = [result.dtype, *(x.dtype for x in case.arguments if x.dtype.name in FLOATS)]
    limits = [ml_dtypes.finfo(dtype) for dtype in types]
    share = 0 if case.exact else max(1e-14, *(3 * float(limit.eps) for limit in limits))
    floor = 0 if case.exact else case.floor + max(float(x.smallest_subnormal) for x in limits)
    return np.allclose(result.astype(float), wanted.astype(float), share, floor, equal_nan=True)


def outcome(call):
    try:
        result = call()
    except (TypeError, ValueError, IndexError, OverflowError) as error:
        return error
    return result if isinstance(result, tuple) else (result,)


def check(device, kind, seed, way):
    """Returns whether the case gave values."""
    case = kind(np.random.default_rng(seed))
    expected = outcome(lambda: case.numpys(*case.arguments))
    results = outcome(lambda: WAYS[way](device, case.function, case.arguments))
    context = f"seed {seed}, {way}: {case.arguments} gave {results!r}, not {expected!r}"
    if isinstance(results, Exception):
        has_cure = case.may_refuse and CURES.search(str(results))
        assert has_cure or isinstance(expected, Exception), context
        return False
    if isinstance(expected, Exception):  # only NumPy checks an index that picks nothing
        assert not np.size(results[0]) or isinstance(expected, OverflowError), context
        return False
    assert all(agrees(*pair, case) for pair in zip(results, expected, strict=True)), context
    return True


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["cpu", "emulator", "emulator:rocket"])
def test_an_op_acts_as_numpy_s_does(name, kind, monkeypatch):
    monkeypatch.setenv("PUMICE_DEVICE", "cpu")
    ways = [way for way in WAYS if way != "at once" or kind in AT_ONCE]
    seeds = range(CASES) if name == "cpu" else range(CASES, CASES + CASES // 5)
    with pumice.open(name, strict=True) as device:
        answered = [check(device, kind, seed, ways[seed % len(ways)]) for seed in seeds]
    assert np.mean(answered) > 0.3


@pytest.mark.parametrize("kind", KINDS)
def test_the_check_sees_a_wrong_result(kind):
    def spoilt(rng):
        case = kind(rng)
        return case._replace(numpys=lambda *x: case.numpys(*(np.roll(one, 1) for one in x)))

    with pumice.open("cpu") as device, pytest.raises(AssertionError):
        for seed in range(60):
            check(device, spoilt, seed, "traced")

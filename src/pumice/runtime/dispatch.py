"""What NumPy's operators and functions do when an operand is a device array or a weight.

A matmul runs on the device. NumPy computes everything else itself, on the array's own memory.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pumice.graph.arrays import without_dispatch
from pumice.graph.node import is_tracing
from pumice.host.types import Precision
from pumice.runtime.context import Context

# NumPy would sum these products in the operands' type, where int8 wraps and float16 overflows.
_PRODUCTS = (
    *("dot", "vdot", "inner", "tensordot", "einsum", "multi_dot", "matrix_power"),
    *("vecdot", "matvec", "vecmat", "convolve", "correlate"),
)
_SUMS = {
    Precision.INT4.dtype: np.int32,
    Precision.INT8.dtype: np.int32,
    Precision.FLOAT16.dtype: np.float32,
    Precision.BFLOAT16.dtype: np.float32,
}

# These read no values. Those that give a view do so through the methods of a device array.
_OF_SHAPES = (
    *(np.shape, np.ndim, np.size, np.result_type),
    *(np.empty_like, np.zeros_like, np.ones_like, np.full_like),
    *(np.reshape, np.transpose, np.swapaxes, np.moveaxis, np.flip, np.split, np.array_split),
)

# While a function is being traced, these go to the methods and operators of a tensor.
_OF_TENSORS = (np.sum, np.mean, np.max)
_TRACED: dict[np.ufunc, Callable[..., Any]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
    np.negative: operator.neg,
    np.equal: operator.eq,
    np.not_equal: operator.ne,
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
    np.bitwise_and: operator.and_,
    np.bitwise_or: operator.or_,
    np.invert: operator.invert,
}

_PLAIN_AXES = (None, [(-2, -1)] * 3, [(-1,), (-2, -1), (-1,)])  # the last two are those of `@=`


def _is_on_device(value: Any) -> bool:
    return hasattr(value, "_as_tensor")


def _on_host(value: Any, *, widened: bool = False) -> Any:
    """The value, with NumPy arrays in place of the device arrays that it is or holds."""
    if type(value) in (list, tuple):
        return type(value)(_on_host(item, widened=widened) for item in value)
    if not _is_on_device(value):
        return value
    values = value._values()
    return values.astype(_SUMS[values.dtype]) if widened and values.dtype in _SUMS else values


def _matmul(context: Context, a: Any, b: Any, *, out: Any = (None,), **options: Any) -> Any:
    (out,), dtype = out, options.pop("dtype", None)
    if options.pop("axes", None) not in _PLAIN_AXES or options:
        raise TypeError("on a device, numpy.matmul takes no other keywords than out and dtype")
    if out is not None and is_tracing():
        raise TypeError("out= and @= can't be used inside a compiled function: write x = x @ b")
    result = context.matmul(a, b)
    for wanted in (dtype, getattr(out, "dtype", None)):
        casting: Any = "safe" if result.dtype == np.int32 else "same_kind"
        if wanted is not None and not np.can_cast(result.dtype, wanted, casting):
            raise TypeError(f"matmul: the {result.dtype} sums don't fit {np.dtype(wanted)}")
    if dtype is not None:
        result = result.astype(dtype)
    if out is None:
        return result
    if out.shape != result.shape:
        raise ValueError(f"out has shape {out.shape}, but the result has shape {result.shape}")
    np.copyto(_on_host(out), result)
    return out


def call_ufunc(
    context: Context, ufunc: np.ufunc, method: str, inputs: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """`__array_ufunc__`, through which the operators go too."""
    if method == "__call__" and ufunc is np.matmul:
        return _matmul(context, *inputs, **kwargs)
    if method == "__call__" and ufunc in _TRACED and not kwargs and is_tracing():
        return _TRACED[ufunc](*(x._as_tensor() if _is_on_device(x) else x for x in inputs))
    operands = _on_host(inputs, widened=ufunc.__name__ in _PRODUCTS)
    results = getattr(ufunc, method)(*operands, **{k: _on_host(v) for k, v in kwargs.items()})
    if not (outs := kwargs.get("out")):
        return results
    if len(outs) == 1:
        return outs[0]
    return tuple(new if out is None else out for out, new in zip(outs, results, strict=True))


def call_function(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """`__array_function__`."""
    if function.__name__ == "matmul":  # that of numpy.linalg
        return np.matmul(*args, **kwargs)
    if function in _OF_SHAPES or (function in _OF_TENSORS and is_tracing()):
        return without_dispatch(function, args, kwargs)
    operands = _on_host(args, widened=function.__name__ in _PRODUCTS)
    result = without_dispatch(function, operands, {k: _on_host(v) for k, v in kwargs.items()})
    return kwargs["out"] if kwargs.get("out") is not None else result

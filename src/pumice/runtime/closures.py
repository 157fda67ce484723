"""Tells whether anything that a function closes over has changed since it was traced.

A walk starts at the function. It follows its variables, the items of containers, and those
attributes whose names occur in the code that it has met. It marks each number's value, each array's
digest and each other object's identity. Libraries' own functions are taken to depend on nothing.

A walk is too slow for every call. So a call first glances at the places that the last walk found,
in loops that run in C, and walks again only if one of them holds something else.
"""

import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain
from typing import Any

import numpy as np

from pumice.host.call import Call
from pumice.host.types import Array

_LIBRARIES = (sys.stdlib_module_names - {"__main__"}) | {"numpy", "ml_dtypes", "pumice", "torch"}
_SMALL_BYTES = 1 << 15  # up to here, a copy is quicker than a digest

# Attributes that Python, decorators and PyTorch's modules read without the user's code naming them.
_IMPLIED = (
    *("__call__", "__getitem__", "__getattr__", "__iter__", "__wrapped__", "__func__"),
    *("_parameters", "_buffers", "_modules"),
)


@lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> frozenset[str]:
    """Its strings count too, for `getattr`."""
    inner = [_names_in(x) for x in code.co_consts if isinstance(x, types.CodeType)]
    strings = [x for x in code.co_consts if isinstance(x, str)]
    return frozenset(code.co_names).union(strings, *inner)


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _is_frozen(array: Array) -> bool:
    """Whether it is read-only, and no view of memory that something else may write."""
    while isinstance(array.base, np.ndarray) and not array.flags.writeable:
        array = array.base
    return not array.flags.writeable and (array.base is None or isinstance(array, np.memmap))


def _digest(array: Array) -> int:
    dense, digest = array.ravel("K"), np.zeros(1, np.uint64)
    Call("fingerprint", x=dense, size=dense.nbytes, out=digest).run()
    return int(digest[0])


class _Walk:
    """It holds other objects only weakly, so that a weight which the user drops is still freed."""

    def __init__(self, function: Callable[..., Any], names: set[str]) -> None:
        """Adds to `names` those of the code that it meets."""
        self._names = names
        self._variables: list[partial[Any]] = []
        self._containers: list[Any] = []
        self._namespaces: list[Any] = []
        self._contents: list[partial[Any]] = []
        self._kept: list[object] = []  # so that no other object takes the id of one that was seen
        self.dead: list[object] = []
        self.marks: list[object] = []
        places: dict[int, int] = {}
        pending: list[Any] = [function]
        for value in pending:
            if (place := places.setdefault(id(value), len(self.marks))) < len(self.marks):
                is_number = isinstance(value, int | float | str)  # which may be shared by chance
                self.marks.append(self.marks[place] if is_number else place)
            else:
                pending += self._visit(value)
        self._first = self._glance()

    def is_current(self) -> bool:
        try:
            return not self.dead and self._glance() == self._first
        except (ValueError, RuntimeError):  # a variable is gone, or a thread is changing a dict
            return False

    def finds_the_same(self, earlier: "_Walk") -> bool:
        has_same_contents = self._first[0] == earlier._first[0]
        return has_same_contents and self.marks == earlier.marks and not earlier.dead

    def _glance(self) -> tuple[list[object], list[int], list[int]]:
        held = chain(map(partial.__call__, self._variables), *self._containers)
        sizes = map(len, chain(self._containers, self._namespaces))
        return list(map(partial.__call__, self._contents)), list(map(id, held)), list(sizes)

    def _visit(self, value: Any) -> Iterable[object]:
        """Marks a value, and gives its parts."""
        mark: object
        parts: Iterable[object] = ()
        kept = value
        if value is None or type(value) in (bool, int, str, bytes):
            mark = value
        elif isinstance(value, float | np.generic):  # 0.0 equals -0.0, and NaN equals nothing
            mark = np.asarray(value).tobytes()
        elif isinstance(value, np.ndarray):
            mark = value.shape, value.strides, value.dtype
            self._watch(value)
        elif isinstance(value, list | tuple | deque | set | dict):
            groups = [value, value.values()] if isinstance(value, dict) else [value]
            self._containers += groups
            mark, parts = len(value), list(chain(*groups))
        else:
            mark, parts = id(value), self._parts(value)
            with suppress(TypeError):
                kept = weakref.ref(value, self.dead.append)
        self.marks.append((type(value), mark))
        self._kept.append(kept)
        return parts

    def _watch(self, array: Array) -> None:
        if _is_frozen(array):
            self._contents.append(partial(id, array))
        elif array.nbytes <= _SMALL_BYTES or array.dtype.hasobject:
            self._contents.append(partial(np.ndarray.tobytes, array))
        else:
            self._contents.append(partial(_digest, np.asarray(array)))

    def _parts(self, value: Any) -> Iterable[object]:
        if isinstance(value, types.FunctionType):
            return self._read_by(value)
        if isinstance(value, types.MethodType):
            return value.__func__, value.__self__
        if isinstance(value, partial):
            return value.func, value.args, value.keywords
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, types.ModuleType):
            return () if _package(value.__name__) in _LIBRARIES else self._named(vars(value))
        if isinstance(value, type):
            own = [x for x in value.__mro__ if _package(x.__module__) not in _LIBRARIES]
            return [part for x in own for part in self._named(vars(x))]
        package = _package(type(value).__module__)
        if package == "pumice":  # a compiled function has a closure, and a handle is read at a call
            return [value._function] if hasattr(value, "_closure") else ()
        if package == "torch" and hasattr(value, "data_ptr"):
            self._contents.append(partial(_of_tensor, value))
            return ()
        slots = sorted(self._names.intersection(getattr(type(value), "__slots__", ())))
        found = [self._follow(partial(getattr, value, name, None)) for name in slots]
        return *found, *self._named(getattr(value, "__dict__", {})), type(value)

    def _follow(self, variable: "partial[Any]") -> object:
        value = variable()
        self._variables.append(variable)
        return value

    def _named(self, namespace: Any, names: Iterable[str] | None = None) -> list[object]:
        self._namespaces.append(namespace)
        present = sorted(namespace.keys() & (self._names if names is None else names))
        return [self._follow(partial(namespace.get, name)) for name in present]

    def _read_by(self, function: types.FunctionType) -> list[object]:
        if _package(function.__globals__.get("__name__")) in _LIBRARIES:
            return self._named(vars(function))
        self._names |= (names := _names_in(function.__code__))
        found = [function.__defaults__, function.__kwdefaults__, *self._named(vars(function))]
        found += self._named(function.__globals__, names)
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # the variable has no value yet
                found.append(self._follow(partial(getattr, cell, "cell_contents")))
        return found


def _of_tensor(tensor: Any) -> int | None:
    """PyTorch's count of changes misses those made through `.data`."""
    with suppress(TypeError, RuntimeError):  # from a tensor that NumPy can't show
        return _digest(tensor.detach().numpy())
    return None if tensor.is_inference() else int(tensor._version)


class Closure:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._names = set(_IMPLIED)
        self._walk: _Walk | None = None

    def note(self) -> None:
        """Call it after a trace, in which the function itself may have changed something."""
        known = 0
        while known < len(self._names):  # a later function may name more of an earlier object
            known = len(self._names)
            self._walk = _Walk(self._function, self._names)

    def has_changed(self) -> bool:
        if (earlier := self._walk) is None or earlier.is_current():
            return False
        if not (walk := _Walk(self._function, self._names)).finds_the_same(earlier):
            return True
        self._walk = walk
        return False

"""The user's handle on a resident weight."""

import numbers
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from pumice.compiler.tiles import Tiles
from pumice.compiler.weights import Source, shape_of
from pumice.graph.arrays import COMPARING_FUNCTIONS, as_array, native, without_dispatch
from pumice.graph.formats import Format, format_of
from pumice.graph.leaves import PackedWeight
from pumice.graph.node import Tensor
from pumice.host.types import Array
from pumice.runtime import dispatch
from pumice.runtime.context import Context


def _source(b: Any, quant: str | None) -> tuple[Source, np.dtype[Any], Format]:
    """What a weight is packed from, checked, with its type and how it will be held."""
    if isinstance(b, Tiles):
        return b, b.dtype, b.format
    joined = isinstance(b, list | tuple) and b and all(getattr(x, "ndim", 0) == 2 for x in b)
    parts = [native(as_array(part)) for part in (b if joined else [b])]
    if parts[0].ndim != 2:
        raise ValueError(f"a weight is a [K, N] matrix, but the shape is {parts[0].shape}")
    if len({part.shape[0] for part in parts}) > 1:
        raise ValueError(f"the parts of a weight differ in K: {[part.shape for part in parts]}")
    formats = {format_of(part.dtype, quant) for part in parts}
    if len(formats) > 1:
        raise TypeError("the parts of a weight differ in type: cast them to one with .astype()")
    return parts, parts[0].dtype, formats.pop()


class Weight:
    """A [K, N] matrix that `Device.pack` made resident. Dropping it frees its memory."""

    def __init__(self, context: Context, b: Any, quant: str | None, spread: bool = True) -> None:
        source, self.dtype, _ = _source(b, quant)
        self._context = context
        self.quant = b.quant if isinstance(b, Tiles) else quant
        with context as site:
            self._resident = site.weight(source, self.dtype, self.quant, spread)
        context.tie(self, self._resident)

    @property
    def shape(self) -> tuple[int, int]:
        return self._resident.shape

    @property
    def nbytes(self) -> int:
        """The memory that it takes, scales included."""
        return self._resident.nbytes

    def update(self, b: Any) -> None:
        """Packs new values in place. Functions compiled with this weight see them."""
        source, dtype, format = _source(b, self.quant)
        if (shape := shape_of(source)) != self.shape:
            raise ValueError(f"the weight has shape {self.shape}, but the update has {shape}")
        if format != self._resident.format:
            raise TypeError(
                f"the weight is {self.dtype}, but the update is {dtype}: "
                f"cast it with .astype({self.dtype})"
            )
        with self._context:
            self._resident.write(source)

    def _tiles(self) -> Tiles:
        """A copy in ordinary memory, which `Device.pack` of any device takes."""
        tiles = Tiles.blank(self.shape, self.dtype, self.quant)
        with self._context:
            self._resident.copy_to(tiles)
            return replace(tiles, faint=self._resident.faint).certified()

    def __rmatmul__(self, a: Any) -> Any:
        return dispatch.call_ufunc(self._context, np.matmul, "__call__", (a, self), {})

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if ufunc is not np.matmul:
            self._values()
        return dispatch.call_ufunc(self._context, ufunc, method, inputs, kwargs)

    def __array_function__(self, function: Any, _types: Any, args: Any, kwargs: Any) -> Any:
        if function in COMPARING_FUNCTIONS:
            self._values()
        return without_dispatch(function, args, kwargs)

    def __eq__(self, other: object) -> bool:
        """A weight is a handle, which equals only itself. Its values can't be compared."""
        is_data = isinstance(other, numbers.Number | list | tuple) or hasattr(other, "__array__")
        if is_data and not isinstance(other, Weight):
            self._values()
        return self is other

    __hash__ = object.__hash__

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a packed weight can't be copied or pickled: pack the matrix again, "
            "or use pumice.save_weights"
        )

    def __repr__(self) -> str:
        return f"<pumice.Weight {self.quant or self.dtype}{list(self.shape)}>"

    def __array__(self, *_: Any, **__: Any) -> Array:
        self._values()

    def _values(self) -> NoReturn:
        raise TypeError("a packed weight can only be the right operand of a matmul")

    def _as_tensor(self) -> Tensor:
        owner = self._context.site.owner
        return Tensor(
            PackedWeight(self._resident.format, self._resident, owner), self.shape, self.dtype
        )

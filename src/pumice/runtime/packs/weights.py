"""Packed weights in a pack: for each name, its tiles, its scales and what it was packed from."""

import json
import os
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pumice.compiler.tiles import NO_FAINT, Tiles
from pumice.errors import PackError
from pumice.graph.formats import FORMATS, OPERANDS, format_of
from pumice.host.types import Precision
from pumice.runtime.device import Device
from pumice.runtime.packs.balanced import Balance, Matrix, read_balance, write_balance
from pumice.runtime.packs.container import Reader, Spec, Writer
from pumice.runtime.packs.safetensors import DTYPES, MALFORMED
from pumice.runtime.weight import Weight

LAYOUT = "rk3588-tiles"

_TYPES = {dtype.name: dtype for dtype in OPERANDS}


class WeightForm(NamedTuple):
    """All of a packed weight but its values."""

    shape: tuple[int, int]
    dtype: np.dtype[Any]
    quant: str | None
    faint: int = 0
    """How many of `Tiles.faint` the pack keeps. With none, it has no tensor for them."""

    def specs(self, name: str) -> dict[str, Spec]:
        format = format_of(self.dtype, self.quant)
        data, scales = Tiles.layout(self.shape, format)
        specs = {
            f"tiles/{name}": Spec(DTYPES["U8"], data),
            f"scales/{name}": Spec(DTYPES["F32"], scales),
        }
        if self.faint:
            specs[f"faint/{name}"] = Spec(DTYPES["U8"], (self.faint, 12))
        if format.precision is Precision.INT4:
            specs[f"slices/{name}"] = Spec(DTYPES["U32"], (1,))
        return specs


def packed_bytes(forms: Mapping[str, WeightForm]) -> int:
    return sum(spec.nbytes for name in forms for spec in forms[name].specs(name).values())


class WeightWriter(Writer):
    """`others` are further tensors, and `about` is further metadata."""

    def __init__(
        self,
        path: Path,
        forms: Mapping[str, WeightForm],
        about: Mapping[str, str],
        others: Mapping[str, Spec] | None = None,
        *,
        replace: bool = True,
    ) -> None:
        specs, described, self._forms = dict(others or {}), {}, forms
        for name, form in forms.items():
            specs |= form.specs(name)
            described[name] = form._asdict() | {"dtype": form.dtype.name}
            if not form.faint:
                del described[name]["faint"]
        weights = json.dumps(described, separators=(",", ":"))
        about = {"kind": "weights", "layout": LAYOUT, **about, "weights": weights}
        super().__init__(path, specs, about, replace=replace)

    def write_tiles(self, name: str, tiles: Tiles) -> None:
        self.write(f"tiles/{name}", tiles.data)
        self.write(f"scales/{name}", tiles.scales)
        if self._forms[name].faint:
            self.write(f"faint/{name}", tiles.faint.view(np.uint8))
        if slice := tiles.certified().slice:
            self.write(f"slices/{name}", np.array([slice], np.uint32))

    def write_matrix(self, name: str, matrix: Matrix) -> None:
        """If it is balanced, `others` had its `balance_specs`."""
        self.write_tiles(name, matrix.tiles)
        write_balance(self, name, matrix.balance)


class WeightReader(Reader):
    def _read_header(self) -> None:
        super()._read_header()
        try:
            if self.about["layout"] != LAYOUT:
                raise self.too_new(f"the layout {self.about['layout']!r}")
            described = json.loads(self.about["weights"])
            self.forms = {name: self._form(name, **each) for name, each in described.items()}
        except MALFORMED:
            raise self.damaged("its list of weights is not valid") from None

    def tiles(self, name: str) -> Tiles:
        form = self.forms[name]
        arrays = {key.partition("/")[0]: self.read(key) for key in self._specs(name, form)}
        faint = arrays["faint"].view(np.int32) if form.faint else NO_FAINT
        slice = int(arrays["slices"][0]) if "slices" in arrays else 0
        try:
            return Tiles(*form[:3], arrays["tiles"], arrays["scales"], faint, slice)
        except ValueError as error:
            raise self.damaged(str(error)) from None

    def balance(self, name: str) -> Balance | None:
        return read_balance(self, name, self.forms[name].shape)

    def matrix(self, name: str) -> Matrix:
        return Matrix(self.tiles(name), self.balance(name))

    def _specs(self, name: str, form: WeightForm) -> dict[str, Spec]:
        specs = form.specs(name)
        if int(self.about["format_version"]) == 1:  # its int4 weights are certified as they load
            specs.pop(f"slices/{name}", None)
        return specs

    def _form(
        self, name: str, /, shape: Any, dtype: str, quant: str | None, faint: Any = 0, **_: Any
    ) -> WeightForm:
        if dtype not in _TYPES or quant not in (None, *FORMATS):
            raise self.too_new(f"a weight of type {dtype!r} with quant={quant!r}")
        depth, columns = shape
        if not all(type(side) is int and side < 1 << 31 for side in shape):
            raise ValueError
        form = WeightForm((depth, columns), _TYPES[dtype], quant, faint)
        if any(self.spec(tensor) != spec for tensor, spec in self._specs(name, form).items()):
            raise ValueError
        return form


def save_weights(path: str | os.PathLike[str], weights: Mapping[str, Weight]) -> None:
    """Saves packed weights by name, for any device. It replaces the file in one step."""
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights is a dict of names and Weights, not {type(weights).__name__}")
    for name, weight in weights.items():
        if not isinstance(name, str) or not isinstance(weight, Weight):
            raise TypeError(f"{name!r} must be a string that names a result of Device.pack")
        name.encode()  # other readers of JSON refuse a lone surrogate
    if os.fspath(path).endswith("/"):  # which `Path` would drop
        raise PackError(f"Can't write {path}: it names a folder. Give a file's name.")
    forms = {
        name: WeightForm(each.shape, each.dtype, each.quant, len(each._resident.faint))
        for name, each in weights.items()
    }
    with closing(WeightWriter(Path(os.path.expanduser(path)), forms, {})) as file:
        file.require_room()
        for name, weight in weights.items():
            file.write_tiles(name, weight._tiles())
        file.commit()


def load_weights(path: str | os.PathLike[str], device: Device) -> dict[str, Weight]:
    """Makes the weights of a pack resident on an open device, exactly as they were saved."""
    if not isinstance(device, Device):
        raise TypeError(f"device is a result of pumice.open, not {device!r}")
    with closing(WeightReader(Path(os.path.expanduser(path)))) as file:
        return {name: _resident(file.matrix(name), device) for name in file.forms}


def _resident(matrix: Matrix, device: Device) -> Weight:
    """A `Weight` has no input scales, so a model's balanced matrix is rounded again without."""
    return device.pack(matrix.values().T, "w8a8") if matrix.balance else device.pack(matrix.tiles)

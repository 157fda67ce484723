"""Stand-ins for the weights and KV pages that the daemon holds."""

from typing import Any

import numpy as np

from pumice.compiler.pages import Batch, Geometry
from pumice.compiler.tiles import Tiles
from pumice.compiler.weights import Source, shape_of
from pumice.graph.formats import format_of
from pumice.host.types import type_name
from pumice.runtime.remote.link import Link
from pumice.runtime.remote.protocol import tiles_in


class RemoteWeight:
    def __init__(
        self,
        link: Link,
        source: Source,
        dtype: np.dtype[Any],
        quant: str | None,
        spread: bool,
    ) -> None:
        self.shape, self.format = shape_of(source), format_of(dtype, quant)
        self.handle = link.handle()
        self._link, self._quant = link, quant
        self._form: dict[str, Any] = {
            "shape": self.shape,
            "dtype": type_name(dtype),
            "quant": quant,
        }
        self._form["spread"] = bool(spread)
        self._form["experts"] = source.experts if isinstance(source, Tiles) else 1
        self.write(source)

    def write(self, source: Source) -> None:
        tiles = source if isinstance(source, Tiles) else Tiles.of(source, self._quant)
        mailbox = self._link.mailbox(tiles.nbytes)
        there = tiles_in(mailbox.data, self.shape, tiles.dtype, tiles.quant)
        there.data[...], there.scales[...] = tiles.data, tiles.scales
        faint = tiles.faint.copy()
        mailbox.data[there.nbytes : tiles.nbytes] = faint.view(np.uint8).reshape(-1)
        del source, tiles
        fields = {"handle": self.handle.number, "mailbox": mailbox.number, **self._form}
        self.nbytes: int = self._link.request("write_weight", **fields, faint=len(faint))["nbytes"]
        self.faint = faint

    def copy_to(self, tiles: Tiles) -> None:
        mailbox = self._link.mailbox(tiles.nbytes)
        self._link.request("read_weight", handle=self.handle.number, mailbox=mailbox.number)
        there = tiles_in(mailbox.data, self.shape, tiles.dtype, tiles.quant)
        tiles.data[...], tiles.scales[...] = there.data, there.scales


class RemotePool:
    """The batch stays here until a run takes it along, so an append is no request of its own."""

    def __init__(self, link: Link, geometry: Geometry) -> None:
        self.geometry, self.handle, self._link = geometry, link.handle(), link
        self.batch: Batch = ()
        link.request("pool", handle=self.handle.number, sizes=geometry)

    def grow(self, count: int) -> None:
        self._link.request("grow", handle=self.handle.number, pages=count)

    def copy(self, source: int, target: int) -> None:
        self._link.request("copy", handle=self.handle.number, pages=(source, target))

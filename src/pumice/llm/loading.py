"""Puts a model's weights on a device: from a pack, from the cache, or packed as they are read."""

import itertools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from typing import NamedTuple

from pumice.compiler.tiles import Tiles
from pumice.errors import ModelError, PackError
from pumice.host.background import submit
from pumice.llm.engine.sequence import Progress
from pumice.llm.folder import Folder, open_folder
from pumice.llm.footprint import require_memory
from pumice.llm.pack_cache import CacheEntry, cache_limit
from pumice.llm.packs.matrices import matrix_forms, tiles_of
from pumice.llm.packs.pack import Pack
from pumice.nn.decoder import Decoder
from pumice.nn.loader import Loader
from pumice.runtime.device import Device
from pumice.runtime.weight import Weight
from pumice.store.checkpoint import Checkpoint

# Matrices that are read or packed while earlier ones are copied to the device.
_AHEAD = 6


class Loaded(NamedTuple):
    folder: Folder
    """The one that was given, unless that had to be read again."""
    network: Decoder
    weight_bytes: int
    cached: bool = False


def load_network(folder: Folder, quant: str, device: Device, progress: Progress | None) -> Loaded:
    require_memory(folder, quant, device)
    loading, source = _Loading(folder, quant, device, progress), folder.checkpoint
    if isinstance(source, Pack):
        return loading.from_tiles(source.file.tiles)
    if loaded := _if_untouched(loading, source):
        return loaded
    # The weights may mix two models. But chmod changes a stamp too, and some network file systems
    # do so all the time, so the second try goes by the content.
    folder = replace(open_folder(folder.path, folder.adapter), name=folder.name)
    source = folder.checkpoint
    assert isinstance(source, Checkpoint)
    loaded = loading._replace(folder=folder).from_checkpoint(source)
    source.sources.require_unchanged()
    return loaded


def _if_untouched(loading: "_Loading", source: Checkpoint) -> Loaded | None:
    """A file that is being replaced may be missing, short or nonsense for a moment."""
    source.sources.keeps_checksums = False
    try:
        loaded = (
            _through_cache(loading, source) if cache_limit() else loading.from_checkpoint(source)
        )
    except ModelError:
        if source.sources.touched():
            return None
        raise
    return None if source.sources.touched() else loaded


def _through_cache(loading: "_Loading", source: Checkpoint) -> Loaded:
    folder, quant = loading.folder, loading.quant
    entry = CacheEntry(
        folder, source, matrix_forms(folder.config.tensors, quant, source.dtype), quant
    )
    if file := entry.open():
        with suppress(PackError), closing(file):
            return loading.from_tiles(file.tiles)._replace(cached=True)

    def pack_and_store(name: str) -> Tiles:
        tiles = tiles_of(source, name, quant)
        entry.add(name, tiles)
        return tiles

    try:
        if not entry.begin():
            return loading.from_checkpoint(source)
        loaded = loading.from_tiles(pack_and_store)
        if not source.sources.touched():
            entry.commit()
        return loaded
    finally:
        entry.abandon()


class _Loading(NamedTuple):
    folder: Folder
    quant: str
    device: Device
    progress: Progress | None

    def from_tiles(self, tiles: Callable[[str], Tiles]) -> Loaded:
        """`tiles` runs on one other thread, in the order in which the network asks."""
        coming = iter(self.folder.config.tensors.matrices)
        started: dict[str, Future[Tiles]] = {}

        def take(name: str) -> Tiles:
            for each in itertools.islice(coming, _AHEAD - len(started)):
                started[each] = submit(reader, tiles, each)
            return started.pop(name).result()

        with ThreadPoolExecutor(1) as reader:
            return self._network(lambda names: self.device.pack(Tiles.joined([*map(take, names)])))

    def from_checkpoint(self, checkpoint: Checkpoint) -> Loaded:
        return self.from_tiles(lambda name: tiles_of(checkpoint, name, self.quant))

    def _network(self, pack: Callable[[Sequence[str]], Weight]) -> Loaded:
        config, checkpoint = self.folder.config, self.folder.checkpoint
        total = sum(map(math.prod, config.tensors.matrices.values()))
        done = size = 0

        def pack_and_count(names: Sequence[str], shape: tuple[int, int]) -> Weight:
            nonlocal done, size
            if self.folder.coming_tokenizer.done():
                self.folder.coming_tokenizer.result()  # a damaged one ends the load now
            weight = pack(names)
            done += math.prod(shape)
            size += weight.nbytes
            if self.progress:
                self.progress(done, total)
            return weight

        network = config.network(Loader(checkpoint, pack_and_count))
        return Loaded(self.folder, network, size)

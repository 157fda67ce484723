"""Puts a model's weights on a device: from a pack, from the cache, or packed as they are read."""

from contextlib import closing, suppress
from dataclasses import replace
from typing import NamedTuple

from pumice.errors import ModelError, PackError
from pumice.llm.calibration import Calibration
from pumice.llm.engine.sequence import Progress
from pumice.llm.folder import Folder, open_folder
from pumice.llm.footprint import require_memory
from pumice.llm.pack_cache import CacheEntry, cache_limit
from pumice.llm.packs.matrices import Matrices
from pumice.llm.packs.pack import Pack
from pumice.llm.packs.placing import place_network
from pumice.llm.rounding import round_model
from pumice.nn.decoder import Decoder
from pumice.nn.encoder import Encoder
from pumice.runtime.device import Device
from pumice.runtime.packs.balanced import Matrix
from pumice.store.checkpoint import Checkpoint


class Loaded(NamedTuple):
    folder: Folder
    """The one that was given, unless that had to be read again."""
    network: Decoder | Encoder
    weight_bytes: int
    formats: dict[str, str]
    """Of each matrix."""
    cached: bool = False


def load_network(
    folder: Folder, quant: str, calibration: Calibration, device: Device, progress: Progress | None
) -> Loaded:
    loading, source = _Loading(folder, quant, calibration, device, progress), folder.checkpoint
    if isinstance(source, Pack):
        source.refuse_calibration(calibration.is_given)
    require_memory(folder, quant, device, calibration.share_8bit)
    if isinstance(source, Pack):
        return loading.placed(source.matrices)
    if loaded := _if_untouched(loading, source):
        return loaded
    # The weights may mix two models. But chmod changes a stamp too, and some network file systems
    # do so all the time, so the second try goes by the content.
    folder = replace(open_folder(folder.path, folder.adapter), name=folder.name)
    source = folder.checkpoint
    assert isinstance(source, Checkpoint)
    loaded = loading._replace(folder=folder).uncached(source)
    source.sources.require_unchanged()
    return loaded


def _if_untouched(loading: "_Loading", source: Checkpoint) -> Loaded | None:
    """A file that is being replaced may be missing, short or nonsense for a moment."""
    source.sources.keeps_checksums = False
    try:
        loaded = _through_cache(loading, source) if cache_limit() else loading.uncached(source)
    except ModelError:
        if source.sources.touched():
            return None
        raise
    return None if source.sources.touched() else loaded


def _through_cache(loading: "_Loading", source: Checkpoint) -> Loaded:
    folder, quant, calibration, device, _ = loading
    entry = CacheEntry(folder, source, quant, calibration)
    if file := entry.open():
        with suppress(PackError), closing(file):
            return loading.placed(Matrices.of_file(file))._replace(cached=True)
    matrices = round_model(folder, source, quant, calibration, device)

    def read_and_store(name: str) -> Matrix:
        matrix = matrices.read(name)
        entry.add(name, matrix)
        return matrix

    try:
        if not entry.begin(matrices):
            return loading.placed(matrices)
        loaded = loading.placed(matrices._replace(read=read_and_store))
        if not source.sources.touched():
            entry.commit()
        return loaded
    finally:
        entry.abandon()


class _Loading(NamedTuple):
    folder: Folder
    quant: str
    calibration: Calibration
    device: Device
    progress: Progress | None

    def uncached(self, source: Checkpoint) -> Loaded:
        folder, quant, calibration, device, _ = self
        return self.placed(round_model(folder, source, quant, calibration, device, cached=False))

    def placed(self, matrices: Matrices) -> Loaded:
        folder = self.folder

        def progress(done: int, total: int) -> None:
            if folder.coming_tokenizer.done():
                folder.coming_tokenizer.result()  # a damaged one ends the load now
            if self.progress:
                self.progress(done, total)

        placed = place_network(folder.config, folder.checkpoint, matrices, self.device, progress)
        formats = {
            name: matrices.forms[name].quant or "" for name in folder.config.tensors.matrices
        }
        return Loaded(folder, *placed, formats)

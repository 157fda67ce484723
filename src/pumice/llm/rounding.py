"""Decides how each matrix of a checkpoint is packed. At 4 bits, that takes a calibration."""

from collections.abc import Mapping
from contextlib import ExitStack

from pumice.host.types import Array
from pumice.llm import calibration as tokens
from pumice.llm.calibration import Calibration
from pumice.llm.folder import Folder
from pumice.llm.footprint import require_calibration_memory
from pumice.llm.imported import imported_matrix, outliers_only
from pumice.llm.pack_cache import open_journal
from pumice.llm.packs.matrices import Matrices, expected_formats, matrix_forms, matrix_of
from pumice.llm.packs.placing import place_network
from pumice.nn.decoder import EMBEDDING, HEAD
from pumice.quantize.balance import measure_scales
from pumice.quantize.calibrate import Calibrator
from pumice.quantize.choice import (
    NARROW,
    WIDE,
    choose_formats,
    default_share,
    probe_tokens,
    sampling_share,
)
from pumice.quantize.journal import Journal, State
from pumice.quantize.products import multiplier
from pumice.quantize.samples import own_samples
from pumice.runtime.device import Device, free_dropped
from pumice.runtime.opening import open_device
from pumice.runtime.packs.balanced import Matrix
from pumice.store.checkpoint import Checkpoint, row_blocks


def round_model(
    folder: Folder,
    checkpoint: Checkpoint,
    quant: str,
    calibration: Calibration,
    device: Device | None,
    *,
    cached: bool = True,
) -> Matrices:
    """Only a calibration uses `device`, and only if it is `cached` can it be resumed."""
    tensors = folder.config.tensors
    if quant not in (WIDE, NARROW):
        return _plain(folder, checkpoint, expected_formats(tensors, quant), {})
    if (kept := folder.kept_formats(quant)) and calibration.is_given:
        raise ValueError(
            f"{folder.name} has 4-bit codes of its own, which are used as they are. Drop "
            "calibration and share_8bit (--calibration, --share-8bit), or use the float model."
        )
    with calibration.stage("Balancing") as progress:
        scales = measure_scales(folder.config, checkpoint, tokens.balancing_ids(folder), progress)
    if kept:
        return _imported(folder, checkpoint, kept, scales)
    if quant == WIDE:
        return _plain(folder, checkpoint, expected_formats(tensors, quant), scales)

    tied = folder.config.tied_head and _are_equal(checkpoint, EMBEDDING, HEAD)
    journal = open_journal(folder, checkpoint, calibration) if cached else Journal()
    losses = journal.resume()
    if not isinstance(losses, dict):
        with ExitStack() as opened:
            if device is None or device.emulated:  # the emulator is only a slower CPU
                device = opened.enter_context(open_device("cpu"))
            samples = not losses and calibration.text is None
            require_calibration_memory(folder, device, samples, journal.is_on_disk)
            if not (state := losses):
                state = _first_state(folder, checkpoint, calibration, device, scales, tied)
                journal.save(state)
            calibrator = Calibrator(folder.decoder, checkpoint, scales, multiplier(device), journal)
            with calibration.stage("Calibrating") as progress:
                losses = calibrator.run(state, progress)
    share = default_share(tensors) if calibration.share_8bit is None else calibration.share_8bit
    formats = choose_formats(tensors, share, losses)
    wide = _plain(folder, checkpoint, formats, scales)

    def read(name: str) -> Matrix:
        return journal.take(name) if formats[name] == NARROW else wide.read(name)

    narrow = {name: journal.input_scales(name) for name in formats if formats[name] == NARROW}
    return Matrices(wide.forms, read, scales | narrow, tied)


def _plain(
    folder: Folder, checkpoint: Checkpoint, formats: Mapping[str, str], scales: Mapping[str, Array]
) -> Matrices:
    """Each weight is rounded to its nearest code."""
    forms = matrix_forms(folder.config.tensors, formats, checkpoint.dtype)
    return Matrices(
        forms, lambda name: matrix_of(checkpoint, name, formats[name], scales.get(name)), scales
    )


def _imported(
    folder: Folder, checkpoint: Checkpoint, kept: Mapping[str, str], scales: Mapping[str, Array]
) -> Matrices:
    """The matrices in `kept` keep their codes, and the others get 8 bits."""
    scales = {name: outliers_only(each) if name in kept else each for name, each in scales.items()}
    formats = expected_formats(folder.config.tensors, WIDE) | dict(kept)
    plain = _plain(folder, checkpoint, formats, scales)

    def read(name: str) -> Matrix:
        if name in kept:
            return imported_matrix(checkpoint, name, kept[name], scales.get(name))
        return plain.read(name)

    return plain._replace(read=read)


def _first_state(
    folder: Folder,
    checkpoint: Checkpoint,
    calibration: Calibration,
    device: Device,
    scales: Mapping[str, Array],
    tied: bool,
) -> State:
    config, tensors = folder.config, folder.config.tensors
    if calibration.text is not None:
        probe, *sequences = tokens.windows(folder, calibration.text, calibration.file)
        return State(sequences, probe[: probe_tokens(tensors)])
    formats = choose_formats(tensors, sampling_share(tensors))
    matrices = _plain(folder, checkpoint, formats, scales)._replace(embeds_by_head=tied)
    with calibration.stage("Loading weights for samples") as progress:
        network, _ = place_network(config, checkpoint, matrices, device, progress)
    ends = {id for id in folder.end_ids if 0 <= id < config.vocab_size}
    banned = [*ends, *folder.tokenizer.missing_ids(config.vocab_size)]
    prompts, length = tokens.prompts(folder), tokens.sequence_length(folder)
    with calibration.stage("Writing samples") as progress:
        probe, *sequences = own_samples(network, device, prompts, length, banned, progress)
    del network
    free_dropped(device)
    return State(sequences, probe[: probe_tokens(tensors)])


def _are_equal(checkpoint: Checkpoint, first: str, second: str) -> bool:
    """A tied model may still store both, and an adapter may change one."""
    return all(
        checkpoint.read(first, rows).tobytes() == checkpoint.read(second, rows).tobytes()
        for rows in row_blocks(checkpoint.shape(first))
    )

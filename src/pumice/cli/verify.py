"""`pumice verify`: what a precision and a device cost in accuracy, on a text."""

import dataclasses
import math
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pumice.cli import models, onnx_files, subjects
from pumice.cli.common import DeviceOption, JsonOption, print_json
from pumice.cli.progress import ProgressBar

if TYPE_CHECKING:
    from pumice.llm import Model
    from pumice.llm.folder import Folder

# Tokens average about four characters, so this many for each is plenty to tokenise.
_CHARACTERS_PER_TOKEN = 32


def command(
    name: models.ModelArgument,
    text_file: Annotated[
        Path | None, typer.Argument(metavar="TEXT_FILE", help="Default: a built-in story.")
    ] = None,
    max_tokens: Annotated[
        int, typer.Option("--max-tokens", metavar="N", min=2, max=100_000, help="Tokens to use.")
    ] = 512,
    original: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="For a pack or a quantised model: what it is from."),
    ] = None,
    adapter: models.AdapterOption = None,
    quant: models.QuantOption = None,
    calibration: models.CalibrationOption = None,
    share_8bit: models.ShareOption = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compare a model on the device with float32 on the CPU.

    Reports perplexity, KL divergence and how often both pick the same next token. Without
    --original, a pack is compared with its own rounded weights, and so is a GGUF file. For a
    MODEL.onnx it compares the outputs, and TEXT_FILE is an .npz file of inputs, or their shape.
    """
    if onnx_files.is_onnx([name]):
        subjects.refuse_options("an ONNX file", original=original, adapter=adapter, quant=quant)
        subjects.refuse_options("an ONNX file", calibration=calibration, share_8bit=share_8bit)
        return onnx_files.verify([name, *([str(text_file)] if text_file else [])], device, as_json)
    from pumice.llm.measure import quality
    from pumice.llm.packs.pack import Pack
    from pumice.store.decoding import read_user_text
    from pumice.store.hub import find_pack

    path = text_file or Path(quality.__file__).with_name("sample.txt")
    with path.open("rb") as file:
        text = read_user_text(file, str(path))
    too_short = ValueError(f"{path} has fewer than 2 tokens of text. Give a longer one.")
    if not text.strip():
        raise too_short
    is_pack, source = bool(find_pack(name)), None
    if original is not None:
        source = (_original_of if is_pack else _unquantised)(name, original, adapter)
    merged = None if source and is_pack else adapter
    with models.loaded(
        name, quant, device, merged, calibration=calibration, share_8bit=share_8bit
    ) as (model, folder):
        reference = source or folder
        ids = model.encode(text[: max_tokens * _CHARACTERS_PER_TOKEN])[:max_tokens]
        if len(ids) < 2:
            raise too_short
        with ProgressBar("Comparing") as progress:
            result = quality.measure_quality(model, reference, ids, progress)
        facts = models.device_facts(model) | _size(model, folder)
    weights = reference.checkpoint
    kind = (
        "packed" if isinstance(weights, Pack) else "expanded" if weights.stored_as else "original"
    )
    facts["reference_weights"] = kind
    if source and not is_pack:
        facts["file"] = _loss_of_file(folder, source, ids)
    if as_json:
        print_json({"model": name} | facts | dataclasses.asdict(result))
        return
    where = f"the first {result.tokens} tokens of {text_file or 'the built-in text'}"
    print(f"{model.quant} against float32, measured on {where}")
    print(f"perplexity       {result.perplexity:.3f} (float32: {result.reference_perplexity:.3f})")
    print(f"KL divergence    {result.mean_kl:.3g} (largest: {result.max_kl:.2g})")
    print(f"  first token    {result.first_token_kl:.2g} (the others: {result.later_kl:.2g})")
    print(f"top-1 agreement  {result.top1_agreement:.1%}")
    shares = ", ".join(f"{share:.0%} {name}" for name, share in facts["formats"].items())
    print(f"bytes a weight   {facts['bytes_per_weight']:.3f} ({shares})")
    if own := facts.get("file"):
        print(
            f"the file alone   KL {own['mean_kl']:.2g}, top-1 {own['top1_agreement']:.1%}, "
            f"at {own['bytes_per_weight']:.2f} bytes a weight"
        )
    elif kind != "original":
        whose = "pack's" if kind == "packed" else "file's"
        print(
            f"Both used the {whose} weights, so their rounding is left out. --original counts it."
        )


def _loss_of_file(folder: "Folder", original: "Folder", ids: list[int]) -> dict[str, float]:
    """Both run in float32. A head that is tied to the embedding counts once among the weights."""
    from pumice.llm.measure.quality import Expanded, measure_quality
    from pumice.nn.decoder import HEAD
    from pumice.store.checkpoint import Checkpoint

    assert isinstance(folder.checkpoint, Checkpoint)
    with ProgressBar("Comparing the file") as progress:
        result = measure_quality(Expanded(folder), original, ids, progress)
    folder.checkpoint.sources.require_unchanged()
    shapes, size = folder.config.tensors.shapes, folder.checkpoint.file_bytes()
    count = sum(map(math.prod, shapes.values())) - folder.config.tied_head * math.prod(shapes[HEAD])
    return dataclasses.asdict(result) | {"bytes": size, "bytes_per_weight": size / count}


def _unquantised(name: str, original: str, adapter: str | None) -> "Folder":
    """The model that a GGUF file or a quantised folder is from. Only its shapes can confirm it."""
    from pumice.llm.folder import open_folder

    quantised, folder = open_folder(name, adapter), open_folder(original, adapter)
    if quantised.path.is_dir() and not getattr(quantised.checkpoint, "stored_as", None):
        raise ValueError(
            f"--original is for a pack or a quantised model, and {name} is not one. Drop it."
        )
    if quantised.config.tensors.shapes != folder.config.tensors.shapes:
        raise ValueError(
            f"{original} has other tensors than {name}. Give the model that it is from."
        )
    return folder


def _size(model: "Model", folder: "Folder") -> dict[str, Any]:
    """Of the matrices, with the head: their bytes on the device, and each format's share."""
    from pumice.llm.model import formats_of

    counts: Counter[str] = Counter()
    for name, format in formats_of(model).items():
        counts[format] += math.prod(folder.config.tensors.matrices[name])
    shares = {format: count / counts.total() for format, count in counts.most_common()}
    return {"bytes_per_weight": model.weight_bytes / counts.total(), "formats": shares}


def _original_of(name: str, original: str, adapter: str | None) -> "Folder":
    """The weights that a pack was made from, which its digests must confirm, under its config."""
    from pumice.llm.folder import open_folder
    from pumice.llm.packs.pack import Pack
    from pumice.models import read_config
    from pumice.store.checkpoint import INDEX_FILE, Checkpoint

    pack, folder = Pack(Path(name).expanduser()), open_folder(original, adapter)
    weights = folder.checkpoint
    digests = weights.digests() if isinstance(weights, Checkpoint) else {}
    # A pack may list an index that was left over in its folder.
    if digests != {k: v for k, v in pack.source_digests.items() if k in digests or k != INDEX_FILE}:
        merged = f"--adapter {pack.adapter_name}" if pack.adapter_name else "no adapter"
        raise ValueError(
            f"{name} was packed from other weights than those of {original}. "
            f"Give --original {pack.source_name}, as it was then, and {merged}."
        )
    return dataclasses.replace(folder, config=read_config(pack.files))

"""`pumice verify`: what a precision and a device cost in accuracy, on a text."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from pumice.cli import models
from pumice.cli.common import DeviceOption, JsonOption, print_json
from pumice.cli.progress import ProgressBar

# Tokens average about four characters, so this many for each is plenty to tokenise.
_CHARACTERS_PER_TOKEN = 32


def command(
    name: models.ModelArgument,
    text_file: Annotated[
        Path | None, typer.Argument(metavar="[TEXT_FILE]", help="Default: a built-in story.")
    ] = None,
    max_tokens: Annotated[
        int, typer.Option("--max-tokens", metavar="N", min=2, max=100_000, help="Tokens to use.")
    ] = 512,
    adapter: models.AdapterOption = None,
    quant: models.QuantOption = "w8a8",
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compare a model on the device with float32 on the CPU.

    Reports perplexity, KL divergence and how often both pick the same next token.
    """
    from pumice.llm import quality

    path = text_file or Path(quality.__file__).with_name("sample.txt")
    with path.open("rb") as file:
        text = models.read_user_text(file, str(path))
    too_short = ValueError(f"{path} has fewer than 2 tokens of text. Give a longer one.")
    if not text.strip():
        raise too_short
    with models.loaded(name, quant, device, adapter) as (model, folder):
        ids = model.encode(text[: max_tokens * _CHARACTERS_PER_TOKEN])[:max_tokens]
        if len(ids) < 2:
            raise too_short
        with ProgressBar("Comparing") as progress:
            result = quality.measure_quality(model, folder, ids, progress)
        facts = models.device_facts(model)
    if as_json:
        print_json({"model": name} | facts | dataclasses.asdict(result))
        return
    source = text_file or "the built-in text"
    print(f"{quant} against float32, measured on the first {result.tokens} tokens of {source}")
    print(f"perplexity       {result.perplexity:.3f} (float32: {result.reference_perplexity:.3f})")
    print(f"KL divergence    {result.mean_kl:.2g} (largest: {result.max_kl:.2g})")
    print(f"top-1 agreement  {result.top1_agreement:.1%}")

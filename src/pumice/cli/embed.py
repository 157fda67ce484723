"""`pumice embed`: a vector for each text."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from pumice.cli import models
from pumice.cli.common import DeviceOption, JsonOption, print_json
from pumice.cli.progress import ProgressBar

TextsArgument = Annotated[
    list[str] | None,
    typer.Argument(metavar="[TEXT]...", help="Without any, each line of --file or of stdin."),
]
FileOption = Annotated[
    Path | None, typer.Option("--file", metavar="FILE", help="A file with a text on each line.")
]
QuantOption = Annotated[
    str | None, typer.Option("--quant", metavar="f16|w8a8", help="The precision. Default: f16.")
]
TruncateOption = Annotated[
    bool, typer.Option("--truncate", help="Cut a text that is too long, in place of an error.")
]


def read_texts(texts: list[str] | None, file: Path | None) -> list[str]:
    """Blank lines, and the spaces around a line, are left out."""
    from pumice.store.decoding import read_user_text

    if texts and file:
        raise ValueError("Give the texts as arguments or in --file, not both.")
    if texts:
        return [models.typed_text(text) for text in texts]
    if file:
        with file.open("rb") as opened:
            content = read_user_text(opened, str(file))
    else:
        content = "" if sys.stdin.isatty() else read_user_text(sys.stdin.buffer, "stdin")
    if lines := [text for line in content.split("\n") if (text := line.strip())]:
        return lines
    raise ValueError("There are no texts. Give them as arguments, in --file or on stdin.")


def command(
    name: models.ModelArgument,
    texts: TextsArgument = None,
    file: FileOption = None,
    prompt_name: Annotated[
        str | None,
        typer.Option("--prompt-name", metavar="NAME", help="One of the model's prompts: query."),
    ] = None,
    prompt: Annotated[
        str | None, typer.Option("--prompt", metavar="TEXT", help="Put this before each text.")
    ] = None,
    dimensions: Annotated[
        int | None,
        typer.Option("--dimensions", metavar="N", min=1, help="Keep only the first N values."),
    ] = None,
    truncate: TruncateOption = False,
    quant: QuantOption = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Turn texts into vectors with an embedding model.

    Each text gives a line of JSON, with the text and its vector.
    """
    texts, prompt = read_texts(texts, file), prompt and models.typed_text(prompt)
    with models.loaded(name, quant, device, task="embed") as (model, _):
        with ProgressBar("Embedding") as progress:
            vectors = model.embed(
                texts,
                prompt_name=prompt_name,
                prompt=prompt,
                dimensions=dimensions,
                truncate=truncate,
                progress=progress,
            )
        if as_json:
            print_json(
                {"model": name, **models.device_facts(model), "embeddings": vectors.tolist()}
            )
        else:
            for text, vector in zip(texts, vectors, strict=True):
                print_json({"text": text, "embedding": vector.tolist()})

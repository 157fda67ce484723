"""`pumice pack`: a model as one file that is ready to run."""

import os
from pathlib import Path
from typing import Annotated

import typer

from pumice.cli import models
from pumice.cli.common import JsonOption, print_json
from pumice.cli.progress import ProgressBar


def command(
    name: models.UnpackedModelArgument,
    output: Annotated[str, typer.Option("--output", "-o", metavar="FILE", help="The pack.")],
    adapter: models.AdapterOption = None,
    quant: Annotated[
        str | None,
        typer.Option("--quant", metavar="w8a8|f16", help="The precision. Default: w8a8."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace FILE if it exists.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Pack a model into one file, with its tokenizer.

    The model commands take the file as their MODEL, on every device. Packing needs no NPU.
    """
    from pumice.llm.folder import open_folder
    from pumice.llm.packer import write_pack
    from pumice.llm.packs.matrices import check_quant

    check_quant(quant)
    path = Path(os.path.expanduser(output))
    is_no_file = output == "-" or output.endswith("/") or (path.exists() and not path.is_file())
    if is_no_file or not path.parent.is_dir():
        raise ValueError(f"Can't write {output}. Give -o a regular file in a folder that exists.")
    if path.exists() and not force:
        raise ValueError(f"{output} exists. Give --force to replace it.")
    folder = open_folder(name, adapter)
    quant = folder.quant(quant)
    with ProgressBar("Packing weights") as progress:
        write_pack(folder, quant, path, replace=force, progress=progress)
    size = path.stat().st_size
    if as_json:
        facts = {"model": name, "adapter": adapter, "quant": quant}
        print_json(facts | {"output": output, "bytes": size})
    else:
        print(f"Wrote {output} ({quant}, {size / 1e6:.0f} MB)")

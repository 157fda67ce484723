"""`pumice pack`: a model as one file that is ready to run."""

import os
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from pumice.cli import models
from pumice.cli.common import DeviceOption, JsonOption, print_json
from pumice.cli.progress import ProgressBar


def command(
    name: models.UnpackedModelArgument,
    output: Annotated[str, typer.Option("--output", "-o", metavar="FILE", help="The pack.")],
    adapter: models.AdapterOption = None,
    quant: Annotated[
        str | None,
        typer.Option("--quant", metavar="w8a8|w4a8|f16", help="The precision. Default: w8a8."),
    ] = None,
    calibration: models.CalibrationOption = None,
    share_8bit: models.ShareOption = None,
    force: Annotated[bool, typer.Option("--force", help="Replace FILE if it exists.")] = False,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Pack a model into one file, with its tokenizer.

    The model commands take the file as their MODEL, on every device. Packing needs no NPU,
    but calibrating for w4a8 uses one if there is one.
    """
    from pumice.llm.folder import open_folder
    from pumice.llm.packer import write_pack
    from pumice.quantize.choice import NARROW
    from pumice.runtime.opening import open_device

    chosen = models.calibration_of(quant, calibration, share_8bit)
    path = Path(os.path.expanduser(output))
    is_no_file = output == "-" or output.endswith("/") or (path.exists() and not path.is_file())
    if is_no_file or not path.parent.is_dir():
        raise ValueError(f"Can't write {output}. Give -o a regular file in a folder that exists.")
    if path.exists() and not force:
        raise ValueError(f"{output} exists. Give --force to replace it.")
    folder = open_folder(name, adapter)
    quant = folder.quant(quant)
    with (
        open_device(device) if quant == NARROW else nullcontext() as npu,
        ProgressBar("Packing weights") as progress,
    ):
        write_pack(
            folder, quant, path, replace=force, progress=progress, calibration=chosen, device=npu
        )
    size = path.stat().st_size
    if as_json:
        facts = {"model": name, "adapter": adapter, "quant": quant}
        print_json(facts | {"output": output, "bytes": size})
    else:
        print(f"Wrote {output} ({quant}, {size / 1e6:.0f} MB)")

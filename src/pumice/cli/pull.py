"""`pumice pull`: downloads models, so that they then load with no connection."""

from typing import Annotated

import typer

from pumice.cli.common import JsonOption, print_json


def command(
    names: Annotated[
        list[str],
        typer.Argument(metavar="MODEL...", help="OWNER/MODEL, OWNER/REPO:QUANT or a Hub URL."),
    ],
    as_json: JsonOption = False,
) -> None:
    """Download models from the Hugging Face Hub.

    After an interruption, the same command goes on from where it was.
    """
    from pumice.llm.folder import open_folder

    for name in names:
        folder = open_folder(name)
        title = folder.adapter or folder.name
        if as_json:
            print_json({"model": title, "path": str(folder.path), "task": folder.task})
        else:
            print(f"{title} is ready for `pumice {folder.task.replace('generate', 'chat')}`.")

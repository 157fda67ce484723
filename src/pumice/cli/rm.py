"""`pumice rm`: deletes downloaded models, and what pumice has cached for them."""

from typing import Annotated

import typer

from pumice.cli.common import JsonOption, print_json


def command(
    names: Annotated[
        list[str], typer.Argument(metavar="MODEL...", help="A name that `pumice list` shows.")
    ],
    as_json: JsonOption = False,
) -> None:
    """Delete downloaded models.

    Other programs that share the Hugging Face cache lose them too. Your own files stay.
    """
    from pumice.llm import pack_cache
    from pumice.store.hub import plain_name
    from pumice.store.library import Library

    names = [*dict.fromkeys(map(plain_name, names))]
    library = Library()
    for name in names:
        library.require(name)
    for name in names:
        if name.partition(":")[0] in set(names) - {name}:  # it goes with its whole repository
            continue
        freed = Library().remove(name) + sum(entry.nbytes for entry in pack_cache.forget(name))
        if as_json:
            print_json({"model": name, "freed_bytes": freed})
        else:
            print(f"Deleted {name}, which frees {freed / 1e6:.0f} MB.")

"""`pumice cache`: what the automatic cache of packed weights holds."""

from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pumice.cli.common import JsonOption, print_json

if TYPE_CHECKING:
    from pumice.llm.pack_cache import Stored


def command(
    action: Annotated[str, typer.Argument(metavar="list|clear", help="What to do.")] = "list",
    name: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="Clear only this model's entries.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """List or clear the cache of packed weights.

    $PUMICE_CACHE_GB bounds its size, and 0 turns it off.
    """
    from pumice.llm import pack_cache
    from pumice.store.hub import plain_name

    if action not in ("list", "clear"):
        raise ValueError(f"cache takes list or clear, not {action!r}")
    folder = pack_cache.cache_folder()
    if action == "list" and name is not None:
        raise ValueError("cache list takes no model. Leave it out.")
    if name is not None:
        entries = pack_cache.forget(plain_name(name))
    else:
        entries = pack_cache.shrink(0) if action == "clear" else pack_cache.stored()
    size = sum(entry.nbytes for entry in entries)
    held = f"{len(entries)} {'entry' if len(entries) == 1 else 'entries'} of {size / 1e6:.0f} MB"
    facts: dict[str, Any] = {"folder": str(folder), "bytes": size}
    if action == "clear":
        facts["deleted"] = len(entries)
        lines = [f"Deleted {held} from {folder}"]
    else:
        limit = pack_cache.cache_limit()
        facts |= {"limit_bytes": limit, "entries": [*map(_facts, entries)]}
        bound = (
            f"the limit is {limit / 1e9:g} GB" if limit else f"${pack_cache.VARIABLE} turns it off"
        )
        lines = [*map(_line, facts["entries"]), f"{held} in {folder}; {bound}"]
    if as_json:
        print_json(facts)
    else:
        print("\n".join(lines))


def _facts(entry: "Stored") -> dict[str, Any]:
    from pumice.llm.pack_cache import about

    facts = about(entry) | {"kind": "calibration" if entry.path.is_dir() else "pack"}
    used = datetime.fromtimestamp(entry.used_at).astimezone().isoformat(timespec="seconds")
    return facts | {"bytes": entry.nbytes, "last_used": used, "file": entry.path.name}


def _line(facts: dict[str, Any]) -> str:
    title = facts["model"] or f"{facts['file']}, which is unreadable"
    if facts["adapter"]:
        title += f" with {facts['adapter']}"
    if facts["kind"] == "calibration":
        title += " (calibration)"
    used = facts["last_used"][:16].replace("T", " ")
    return f"{used} {facts['bytes'] / 1e6:>6.0f} MB  {facts['quant'] or '':<5} {title}"

"""`pumice list`: the downloaded models, and the memory that each needs."""

from typing import TYPE_CHECKING, Any

from pumice.cli.common import JsonOption, note, print_json
from pumice.errors import PumiceError

if TYPE_CHECKING:
    from pumice.store.library import Download


def command(as_json: JsonOption = False) -> None:
    """List the downloaded models, and whether each fits here."""
    from pumice.driver.linux import LinuxSystem
    from pumice.runtime.memory import available_memory
    from pumice.store.library import Library

    room = (available_memory(LinuxSystem()) or [None])[0]
    found = [_facts(download, room) for download in Library().downloads()]
    models = [facts for facts in found if facts]
    if as_json:
        return print_json({"available_bytes": room, "models": models})
    if not models:
        return note("No model is downloaded. Try: pumice pull HuggingFaceTB/SmolLM2-135M-Instruct")
    _print_table(models)
    if room is not None:
        note(f"Memory is counted, without a conversation's cache. {_size(room)} is available here.")
    if others := len(found) - len(models):
        note(f"The cache also has {others} that pumice can't load. See `hf cache ls`.")


def _facts(download: "Download", room: int | None) -> dict[str, Any] | None:
    from pumice.llm.folder import summary_of
    from pumice.llm.footprint import needed_memory

    facts = {"name": download.name, "bytes": download.nbytes, "stored_as": None, "precisions": {}}
    if not download.path:
        return facts | {"kind": "unfinished"} if download.is_unfinished else None
    try:
        kind, stored_as, config = summary_of(download.path)
    except (PumiceError, OSError):
        return None
    quants = ("w4a8", "w8a8", "f16")[kind != "generate" :]
    sizes = {quant: needed_memory(config, quant) for quant in quants} if config else {}
    precisions = {
        quant: {"counted_bytes": size, "fits": room and size <= room}
        for quant, size in sizes.items()
    }
    kind = kind.replace("generate", "chat")
    return facts | {"kind": kind, "stored_as": stored_as, "precisions": precisions}


def _print_table(models: list[dict[str, Any]]) -> None:
    rows = [["NAME", "KIND", "ON DISK", "STORED AS", "MEMORY"]]
    for facts in models:
        needs = [
            f"{quant} {_size(need['counted_bytes'])}{' (too large)' * (need['fits'] is False)}"
            for quant, need in facts["precisions"].items()
        ]
        stored = [_size(facts["bytes"]), facts["stored_as"] or ""]
        rows.append([facts["name"], facts["kind"], *stored, ", ".join(needs)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _size(nbytes: int) -> str:
    return f"{nbytes / 1e9:.1f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:.0f} MB"

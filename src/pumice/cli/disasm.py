"""`pumice disasm`: a trace's tasks, with named fields and a one-line meaning."""

from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pumice.cli.common import JsonOption, print_json

if TYPE_CHECKING:
    from pumice.isa.disassembly import Listed


def command(
    trace: Annotated[Path, typer.Argument(metavar="TRACE", help="A .npz trace.")],
    brief: Annotated[bool, typer.Option("--brief", help="Leave out the fields.")] = False,
    zeros: Annotated[bool, typer.Option("--zeros", help="Show fields that are zero too.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Print a trace's tasks, with their hazards and fields."""
    from pumice.isa.disassembly import listing
    from pumice.isa.trace_reader import load_trace

    tasks = (_describe(listed, brief, zeros) for listed in listing(load_trace(trace)))
    if as_json:
        print_json({"tasks": list(tasks)})
        return
    for task in tasks:
        _print(task)


def _describe(listed: "Listed", brief: bool, zeros: bool) -> dict[str, Any]:
    from pumice.isa.disassembly import blocks, meaning, named_fields

    task = listed.fetched.task
    fields = {} if brief else named_fields(task)
    return {
        "submit": listed.submit,
        "job": listed.fetched.job,
        "task": listed.fetched.position,
        "address": listed.fetched.iova,
        "blocks": blocks(task),
        "meaning": meaning(task),
        "findings": [
            {"rule": finding.rule, "severity": finding.severity.value, "message": str(finding)}
            for finding in listed.findings
        ],
        "fields": {name: value for name, value in fields.items() if value or zeros},
    }


def _print(task: dict[str, Any]) -> None:
    from pumice.isa.disassembly import shown

    print("submit {submit} job {job} task {task} at {address:#x}: {meaning}".format(**task))
    for finding in task["findings"]:
        print("  {severity}: {message}".format(**finding))
    if task["fields"]:
        print(f"  {'blocks':<28}{task['blocks']}")
    for register, names in groupby(task["fields"], key=lambda name: name.rpartition(".")[0]):
        values = [f"{n.rpartition('.')[2]}={shown(n, task['fields'][n])}" for n in names]
        print(f"  {register:<28}{' '.join(values)}")

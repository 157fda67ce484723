"""`pumice diff`: two traces' programs, field by field."""

from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pumice.cli.common import JsonOption, print_json
from pumice.errors import HazardError

if TYPE_CHECKING:
    from pumice.isa.task import Task


def command(
    a: Annotated[Path, typer.Argument(metavar="A", help="A .npz trace.")],
    b: Annotated[Path, typer.Argument(metavar="B", help="Another.")],
    addresses: Annotated[bool, typer.Option("--addresses", help="Compare addresses too.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Compare the programs of two traces field by field. Exits with 1 if they differ."""
    from pumice.isa.disassembly import differences, shown

    first, second = _tasks(a), _tasks(b)
    found = differences(first, second, addresses=addresses)
    if as_json:
        listed = [difference._asdict() for difference in found]
        print_json({"tasks": [len(first), len(second)], "differences": listed})
    else:
        for field, left, right, tasks in found:
            print(f"{_numbers(tasks)}: {field}: {shown(field, left)} | {shown(field, right)}")
        count = f"{len(found) or 'no'} difference{'s' * (len(found) != 1)}"
        aside = "" if addresses else ", addresses aside"
        print(f"{count} between {len(first)} and {len(second)} tasks{aside}")
    if found:
        raise typer.Exit(1)


def _tasks(path: Path) -> list["Task"]:
    from pumice.isa.program import Program
    from pumice.isa.trace_reader import load_trace

    trace = load_trace(path)
    program = Program(trace)
    try:
        return [fetched.task for submit in trace.submits for fetched in program.advance(submit)]
    except HazardError as error:
        raise HazardError(f"{path}: {error}") from None


def _numbers(tasks: list[int]) -> str:
    """Task numbers, with runs shortened: "tasks 0-3, 7"."""
    runs = []
    for _, pairs in groupby(enumerate(tasks), key=lambda pair: pair[1] - pair[0]):
        run = [task for _, task in pairs]
        runs.append(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]))
    return ("tasks " if len(tasks) > 1 else "task ") + ", ".join(runs)

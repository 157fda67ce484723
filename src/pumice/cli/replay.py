"""`pumice replay`: runs traces and checks their results."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pumice.cli.common import DeviceOption, JsonOption, note, print_json, report_error
from pumice.errors import DeviceError, TraceError

if TYPE_CHECKING:
    from pumice.driver.port import System


def command(
    traces: Annotated[
        list[Path], typer.Argument(metavar="TRACE", help=".npz traces, or folders of them.")
    ],
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="BLOCK.REGISTER.FIELD=VALUE",
            help="Change a field in every task that writes its register. May be repeated.",
        ),
    ] = None,
    repeat: Annotated[
        int, typer.Option("--repeat", min=1, help="Run each trace this many times.")
    ] = 1,
    unsafe: Annotated[
        bool, typer.Option("--unsafe", help="Give a board programs that may hang it.")
    ] = False,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run traces under their own kernel driver and check them. Exits with 0 only if all pass."""
    from pumice.board.replay.run import Outcome, replay
    from pumice.isa.program import parse_edit
    from pumice.isa.trace_reader import load_trace

    edits = [parse_edit(text) for text in settings or ()]
    paths = [path for given in traces for path in _files(given)]
    board, where = _board(device)
    note(f"replaying on {where}")
    cases = []
    for path in paths:
        try:
            outcome = replay(load_trace(path), board, edits=edits, repeat=repeat, unsafe=unsafe)
        except TraceError as error:
            report_error(error)
            outcome = Outcome(failure=str(error) if as_json else "it can't be loaded")
        for warning in outcome.warnings:
            note(f"warning: {path.stem}: {warning}")
        cases.append({"file": str(path), "passed": not outcome.failure, **asdict(outcome)})
        if not as_json:
            print(_line(path.stem, cases[-1]), flush=True)
    passed = sum(case["passed"] for case in cases)
    if as_json:
        print_json({"emulated": not board, "passed": passed, "total": len(cases), "cases": cases})
    else:
        print(f"{passed} of {len(cases)} cases pass")
    if passed < len(cases):
        raise typer.Exit(1)


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    # macOS leaves a hidden twin of each file on other file systems.
    found = sorted(file for file in path.glob("*.npz") if not file.name.startswith("."))
    if not found:
        raise TraceError(f"{path} holds no .npz traces")
    return found


def _board(device: str | None) -> tuple["System | None", str]:
    from pumice.driver.discovery import find_node
    from pumice.driver.linux import LinuxSystem
    from pumice.runtime.opening import emulated_driver, resolve

    name = resolve(device)
    if name in ("cpu", "daemon"):
        choices = "auto, rknpu, rocket or emulator"
        raise DeviceError(f"register programs can't run on the device {name!r}: use {choices}")
    if emulated_driver(name):
        return None, "the emulator"
    system = LinuxSystem()
    return system, str(find_node(system, None if name == "auto" else name))


def _line(name: str, case: dict[str, Any]) -> str:
    if case["passed"]:
        runs = f" in {case['runs']} runs" if case["runs"] > 1 else ""
        error = f"largest error {case['largest_error']:.3g}"
        return f"pass  {name}: {case['checked']} values{runs}, {error}"
    runs = f" ({case['failed_runs']} of {case['runs']} runs fail)" if case["runs"] > 1 else ""
    return f"FAIL  {name}: {case['failure']}{runs}"

"""`pumice run`: any Linux program, against an emulated NPU or recorded on a real one."""

import errno
import os
import re
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pumice.cli.common import JsonOption, note, print_json, report_error
from pumice.errors import TraceError

if TYPE_CHECKING:
    from pumice.driver.recorder import Recorder
    from pumice.emulator.shim.backends import Backend

CONTEXT_SETTINGS = {"allow_interspersed_args": False}

_EMULATED = {"emulator": "rknpu", "emulator:rknpu": "rknpu", "emulator:rocket": "rocket"}
_REAL = ("rknpu", "rocket")
_NOT_FOUND, _NOT_EXECUTABLE = 127, 126
_REPEATS = 3


class _Warnings:
    """Prints each kind of warning a few times. Kinds differ in more than their numbers."""

    def __init__(self) -> None:
        self.messages: list[str] = []
        self._seen: dict[str, int] = {}

    def __call__(self, message: str) -> None:
        kind = re.sub(r"0x[0-9a-f]+|\d+", "", message)
        count = self._seen[kind] = self._seen.get(kind, 0) + 1
        if count <= _REPEATS:
            self.messages.append(message)
            note(f"pumice: warning: {message}" + (" (no more of these)" * (count == _REPEATS)))


def command(
    words: Annotated[
        list[str],
        typer.Argument(metavar="COMMAND", help="The program and its arguments, after --."),
    ],
    driver: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The kernel driver to emulate: rknpu (the default), rocket or rocket-patched.",
        ),
    ] = None,
    device: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="emulator or emulator:rocket; on a board, rknpu or rocket to use the real NPU.",
        ),
    ] = "emulator",
    record: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save what is submitted as a trace.")
    ] = None,
    strict: Annotated[
        bool,
        typer.Option("--strict", help="Emulate the CPU's cache, so that a missing sync shows."),
    ] = False,
    json: JsonOption = False,
) -> None:
    """Run any program against an emulated NPU.

    Exits with the program's status.
    """
    from pumice.driver.recorder import Recorder
    from pumice.emulator.machine import Machine
    from pumice.emulator.shim.backends import Board, Emulated

    warn = _Warnings()
    if device in _REAL:
        if strict or driver not in (None, device):
            raise ValueError("--driver and --strict are for the emulator: drop them, or --device")
        machine = None
    else:
        name = _emulated_driver(device, driver)
        machine = Machine(name, strict=strict, foreign=True, faithful=True, shared=True, warn=warn)
    backend = Emulated(machine) if machine else Board(device)
    status = _run(words, backend, Recorder(record, backend.driver) if record else None, warn)
    if json:
        counted = ("submits", "tasks", "macs", "bytes_synced")
        counts = {name: getattr(machine.counters, name) for name in counted} if machine else {}
        print_json(
            {"status": status, "emulated": bool(machine), **counts, "warnings": warn.messages}
        )
    raise typer.Exit(status)


def _emulated_driver(device: str, driver: str | None) -> str:
    if device not in _EMULATED:
        raise ValueError(f"run has no device {device!r}: use {', '.join([*_EMULATED, *_REAL])}")
    if ":" in device and driver and not driver.startswith(_EMULATED[device]):
        raise ValueError(f"--device {device} and --driver {driver} disagree: give one of them")
    return driver or _EMULATED[device]


def _run(words: list[str], backend: "Backend", recorder: "Recorder | None", warn: _Warnings) -> int:
    from pumice.emulator.shim import process
    from pumice.emulator.shim.server import Server

    with closing(Server(backend, recorder, warn)) as server:
        try:
            status = process.run(words, server.environment(os.environ))
        except OSError as error:
            cure = f"Check its path and mode. To talk with a model, run: pumice chat {words[0]}"
            report_error(ValueError(f"can't run {words[0]}: {error.strerror}. {cure}"))
            return _NOT_FOUND if error.errno == errno.ENOENT else _NOT_EXECUTABLE
    try:
        if recorder:
            recorder.finish()
    except TraceError as error:
        report_error(error)
        return status or 1
    return status

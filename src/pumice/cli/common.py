"""What all commands share: their options, plain output, and errors as one line.

Text goes out through `print`, so nothing that a user or a model wrote is ever read as markup.
"""

import io
import json
import os
import re
import signal
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from pumice.cli.output import guard_output
from pumice.errors import PumiceError

DeviceOption = Annotated[
    str | None,
    typer.Option(
        "--device",
        metavar="NAME",
        help="auto, rknpu, rocket, emulator, emulator:rocket, cpu or daemon. "
        "Default: $PUMICE_DEVICE, else auto.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

# Typer's releases take this class from Click or from a private copy of it, and export neither.
_UsageError: Any = next(
    base for base in typer.BadParameter.__mro__ if base.__name__ == "UsageError"
)


def parse_size(option: str, size: str) -> int:
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([KMGT]?)(?:i?B)?", size.strip(), re.I | re.A)
    number = int(float(found[1]) * 1024 ** " KMGT".index(found[2].upper() or " ")) if found else 0
    if not 1 << 20 <= number <= 1 << 44:
        raise ValueError(f"{option} is a size from 1M to 16T, such as 2G, not {size!r}")
    return number


def require_packages(purpose: str, *packages: str) -> None:
    """The cure names the extra's packages, so that it works however pumice was installed."""
    projects = {"PIL": "pillow", "zmq": "pyzmq"}
    if missing := [projects.get(name, name) for name in packages if find_spec(name) is None]:
        raise PumiceError(f"{purpose} needs {missing[0]}. Run: pip install {' '.join(missing)}")


def note(message: str) -> None:
    """Prints progress or a remark, which belongs on stderr."""
    print(message, file=sys.stderr, flush=True)


def print_json(result: object) -> None:
    """Prints a result as one line of JSON."""
    print(json.dumps(result, ensure_ascii=False), flush=True)


def write_file(path: Path, text: str) -> None:
    """Writes a result. If that fails, the error names the file, and an older one stays whole."""
    from pumice.host.draft import replacing

    is_stream = path.exists() and not path.is_file()  # such as /dev/stdout
    try:
        with path.open("wb") if is_stream else replacing(path) as file:
            file.write(text.encode())
    except OSError as error:
        error.filename = f"Can't write {path}"
        raise


def report_error(error: BaseException, hint: str = "") -> None:
    """Prints an error as one line."""
    lines = (line.strip() for line in [*_describe(error).splitlines(), hint])
    note("pumice: error: " + " ".join(line for line in lines if line))


def use_utf8() -> None:
    """Makes stdout and stderr UTF-8, whatever the locale says."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")


def replace_closed_streams() -> None:
    """Python gives None for a standard stream that the parent process closed."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115


def run_reporting_errors(command: Callable[[], int], usage_hint: str = "") -> int:
    """Runs a command, and turns the ways in which it may end into an exit status."""
    guard_output()
    try:
        status = _raising_broken_pipe(command)
        sys.stdout.flush()
    except BrokenPipeError:
        _discard_output()
        return 128 + signal.SIGPIPE
    except (KeyboardInterrupt, typer.Abort):
        return 128 + signal.SIGINT
    except _UsageError as error:
        report_error(error, usage_hint)
        return 2
    except (PumiceError, ValueError, OSError, MemoryError) as error:
        report_error(error)
        _flush_or_discard_output()
        return 1
    return status


def _raising_broken_pipe(command: Callable[[], int]) -> int:
    """Typer turns a closed pipe into status 1, which a script can't tell from a failure."""
    try:
        return command()
    except SystemExit as end:
        if isinstance(end.__context__, BrokenPipeError):
            raise end.__context__ from None
        raise


def _describe(error: BaseException) -> str:
    if isinstance(error, _UsageError):
        command = error.ctx.command_path if error.ctx else "pumice"
        message = error.format_message()
        return f"{message}{'' if message.endswith(('.', '?')) else '.'} See '{command} --help'."
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if isinstance(error, MemoryError):
        return f"out of memory. {error}"
    return str(error) or type(error).__name__


def _flush_or_discard_output() -> None:
    try:
        sys.stdout.flush()
    except OSError:
        _discard_output()


def _discard_output() -> None:
    """Python flushes stdout again as it exits, and would complain of the same failure."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

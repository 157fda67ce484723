"""The `pumice` command: one module per subcommand, each with a function named `command`.

A module imports what is heavy (NumPy, the runtime) inside its function, so that `--help` is quick.
It ends with `raise typer.Exit(status)` to fail without a message, and raises `PumiceError`,
`ValueError` or `OSError` to fail with one.
"""

import importlib
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import Annotated

import typer

from pumice.cli.common import replace_closed_streams, run_reporting_errors, use_utf8

__all__ = ["main"]

# The modules of this package, in the order of `--help`. A module may set `CONTEXT_SETTINGS`.
_COMMANDS = [
    "generate",
    "chat",
    "embed",
    "rerank",
    "serve",
    "detect",
    "verify",
    "finetune",
    "pull",
    "list",
    "rm",
    "pack",
    "cache",
    "daemon",
    "status",
    "doctor",
    "selftest",
    "report",
    "plan",
    "bench",
    "replay",
    "disasm",
    "diff",
    "run",
]

# These compute for long in a process of their own. A library leaves its caller's threads alone.
_ON_BIG_CORES = {
    *("generate", "chat", "embed", "rerank", "serve", "detect"),
    *("verify", "finetune", "pack", "daemon", "bench"),
}


@contextmanager
def _on_big_cores() -> Iterator[None]:
    from pumice.host import threads  # it loads the C library, which `--help` doesn't need

    with threads.on_big_cores():
        yield


def _print_version(wanted: bool) -> None:
    if wanted:
        from pumice.version import VERSION

        print(f"pumice {VERSION}")
        raise typer.Exit()


def _root(
    context: typer.Context,
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """The open Python stack for the Rockchip RK3588 NPU."""
    if context.invoked_subcommand is None:
        print(context.get_help())


def _application(arguments: Sequence[str]) -> typer.Typer:
    application = typer.Typer(
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    application.callback(invoke_without_command=True)(_root)
    named = [name for name in _COMMANDS if name in arguments[:1]]
    for name in named or _COMMANDS:
        module = importlib.import_module(f"pumice.cli.{name}")
        settings = getattr(module, "CONTEXT_SETTINGS", None)
        command = _on_big_cores()(module.command) if name in _ON_BIG_CORES else module.command
        application.command(name, context_settings=settings)(command)
    return application


def _usage_hint(words: Sequence[str]) -> str:
    """A prompt such as "- a list" is read as options, and the error names only its first letter."""
    parsed = takewhile(lambda word: word != "--", words)
    option_or_number = re.compile(r"-[a-z]?[\d.]*|--[a-z][\w-]*(=.*)?", re.DOTALL)
    strays = [word for word in parsed if word[:1] == "-" and not option_or_number.fullmatch(word)]
    if "generate" in words[:1] and strays:
        return "A prompt that starts with - goes last, after --."
    return ""


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command line, by default the process's own, and returns its exit status."""
    replace_closed_streams()
    use_utf8()
    words = [*(sys.argv[1:] if arguments is None else arguments)]  # `list` is a module here

    def run() -> int:
        status = _application(words)(words, prog_name="pumice", standalone_mode=False)
        return status if isinstance(status, int) else 0

    return run_reporting_errors(run, _usage_hint(words))

"""`pumice report`: everything that a board can tell about pumice, in one file to share."""

import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Annotated, Any

import typer

from pumice.cli.common import DeviceOption, JsonOption, note, print_json, write_file

FORMAT = 1
_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MOST_KL = 0.02  # ten times what that model's rounding costs on the emulator
_CHECKS = {"doctor": ["doctor"], "selftest": ["selftest"], "matmuls": ["bench"]}
_MODEL_CHECKS = {"model_accuracy": ["verify", _MODEL], "model_speed": ["bench", _MODEL]}


def command(
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The report.")
    ] = Path("pumice-report.json"),
    model: Annotated[
        bool, typer.Option(help="Also check a language model, which downloads 270 MB.")
    ] = True,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check this board, and write one report to share.

    It runs doctor, the self-test and the benchmarks.

    Save your work first: a job that a board can't run may hang it. If so, power it off and on, and
    run this again. The report has no names, paths or addresses, and nothing is sent anywhere.
    """
    from pumice.board.private import without_private
    from pumice.runtime.opening import emulated_driver, resolve
    from pumice.version import VERSION

    if (name := resolve(device)) in ("cpu", "daemon"):
        raise ValueError("a report is of the NPU itself: use --device auto or --device emulator")
    _refuse_another_file(output)
    checks = _CHECKS | (_MODEL_CHECKS if model else {})
    results: dict[str, Any] = {title: {"status": "not run"} for title in checks}
    report = {"pumice_report": FORMAT, "pumice": VERSION, "emulated": bool(emulated_driver(name))}

    def save() -> None:
        write_file(output, json.dumps(report | results, indent=1) + "\n")

    for title, words in checks.items():
        note(f"== pumice {' '.join(words)}")
        results[title] = {"status": "started"}  # which is what stays if the board hangs
        save()
        results[title] = without_private(_judged(_result_of([*words, "--device", name, "--json"])))
        save()
        if results["doctor"]["status"] != "passed":
            break
    if as_json:
        print_json(report | results)
    else:
        for title, result in results.items():
            print(f"{title:<15} {result['status']}")
        origin = "the emulator, not of a board" if report["emulated"] else "this board"
        print(f"{output} is a report of {origin}. Read it, and share it if you like.")
    if any(result["status"] != "passed" for result in results.values()):
        raise typer.Exit(1)


def _refuse_another_file(path: Path) -> None:
    if path.is_file():
        with path.open("rb") as file:
            if b'"pumice_report"' not in file.read(64):
                raise ValueError(f"{path} exists, and is no report. Choose another with --output.")


def _judged(check: dict[str, Any]) -> dict[str, Any]:
    """`verify` only measures, and exits with 0 however wrong the model's answers are."""
    if check.get("result", {}).get("mean_kl", 0) <= _MOST_KL:
        return check
    return check | {"status": "failed", "failure": f"the mean KL divergence is over {_MOST_KL}"}


def _result_of(words: list[str]) -> dict[str, Any]:
    """Each command has a process of its own, so that its crash costs no other result."""
    command, last = [sys.executable, "-m", "pumice", *words], ""
    with TemporaryFile() as printed:
        with subprocess.Popen(
            command, stdout=printed, stderr=subprocess.PIPE, encoding="utf-8", errors="replace"
        ) as process:
            for line in process.stderr or ():
                note(last := line.rstrip())
        result: dict[str, Any] = {"status": "failed" if process.returncode else "passed"}
        printed.seek(0)
        with suppress(ValueError):
            return result | {"result": json.load(printed)}
    return result | {"exit_status": process.returncode, "failure": last}

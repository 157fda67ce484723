import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.cli import COMMAND, assert_refused, environment, run_pumice

from pumice.cli import main
from pumice.cli.common import run_reporting_errors
from pumice.errors import DeviceError
from pumice.version import VERSION


def test_version():
    result = run_pumice("--version")
    assert (result.returncode, result.stdout) == (0, f"pumice {VERSION}\n")
    assert f'version = "{VERSION}"' in (Path(__file__).parents[2] / "pyproject.toml").read_text()


def test_help_imports_nothing_heavy():
    script = (
        "import sys, pumice.cli; pumice.cli.main(['--help']); print(*sys.modules, file=sys.stderr)"
    )
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, env=environment()
    )
    imported = set(result.stderr.split())
    assert "Usage: pumice" in result.stdout
    assert "pumice.cli.generate" in imported
    heavy = {"numpy", "ml_dtypes", "huggingface_hub", "tokenizers", "jinja2", "rich.console"}
    heavy |= {"torch", "transformers", "fastapi", "uvicorn", "pydantic", "asyncio"}
    assert not imported & heavy
    layers = {name.split(".")[1] for name in imported if name.startswith("pumice.")}
    assert layers <= {"cli", "errors", "version"}


def test_a_usage_error_is_one_line():
    result = run_pumice("--[bold]frobnicate")
    assert_refused(result, "--[bold]frobnicate", "pumice --help")
    assert result.returncode == 2


@pytest.mark.parametrize("prompt", ["- a list", "-5 + 3?", "-n is what?", "--- title", "-hello"])
def test_a_prompt_that_starts_with_a_dash_gets_a_hint(prompt, tmp_path, capsys):
    assert main(["generate", str(tmp_path), prompt]) == 2
    assert "goes last, after --" in capsys.readouterr().err
    assert main(["generate", str(tmp_path), "--", prompt]) == 1
    assert "config.json" in capsys.readouterr().err


@pytest.mark.parametrize("line", ["generate m hi --sede 1", "generate m hi -n -1", "plan -hello"])
def test_a_wrong_option_gets_no_such_hint(line, capsys):
    assert main(line.split()) == 2
    assert "prompt" not in capsys.readouterr().err


def test_help_cuts_no_summary_short(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert main(["--help"]) == 0
    summaries = capsys.readouterr().out.partition("Commands:")[2]
    assert "disasm" in summaries and "..." not in summaries


def test_doctor_takes_an_emulator_that_follows_its_self_test(capsys):
    assert main(["doctor", "--device", "emulator:rocket+selftest"]) == 0
    assert "/dev/accel/accel0" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (DeviceError("no [red]NPU[/red]\n  here"), 1, "pumice: error: no [red]NPU[/red] here\n"),
        (ValueError("bad shape"), 1, "pumice: error: bad shape\n"),
        (FileNotFoundError(2, "No such file", "a.txt"), 1, "pumice: error: a.txt: No such file\n"),
        (KeyboardInterrupt(), 130, ""),
    ],
)
def test_errors_become_a_line_and_a_status(error, status, message, capsys):
    def fail():
        raise error

    assert run_reporting_errors(fail) == status
    assert capsys.readouterr().err == message


@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize("line", ["--version", "--help", "plan --help", "plan 64 64 64 --json"])
def test_a_closed_pipe_ends_as_it_does_for_cat(line, unbuffered):
    reader, writer = os.pipe()
    os.close(reader)
    env = environment(PYTHONUNBUFFERED=unbuffered)
    with open(writer, "wb") as pipe:
        result = subprocess.run(
            [*COMMAND, *line.split()], stdout=pipe, stderr=subprocess.PIPE, env=env
        )
    assert (result.returncode, result.stderr) == (128 + signal.SIGPIPE, b"")


def test_output_is_utf8_in_any_locale():
    script = "from pumice.cli.common import use_utf8; use_utf8(); print('\\u65e5')"
    env = environment(PYTHONIOENCODING="latin-1")
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, env=env)
    assert result.stdout == "日\n".encode()

import subprocess
import sys
from pathlib import Path

import pytest
from support.cli import COMMAND, assert_refused, environment, run_pumice

from pumice.cli.common import run_reporting_errors
from pumice.errors import DeviceError
from pumice.version import VERSION


def test_version():
    result = run_pumice("--version")
    assert (result.returncode, result.stdout) == (0, f"pumice {VERSION}\n")
    assert f'version = "{VERSION}"' in (Path(__file__).parents[2] / "pyproject.toml").read_text()


def test_help_imports_nothing_heavy():
    result = run_pumice("--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "Usage: pumice" in result.stdout
    assert "typer" in imported
    assert not imported & {"numpy", "huggingface_hub", "tokenizers", "jinja2", "rich.console"}


def test_a_usage_error_is_one_line():
    result = run_pumice("--[bold]frobnicate")
    assert_refused(result, "--[bold]frobnicate", "pumice --help")
    assert result.returncode == 2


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


def test_a_closed_pipe_is_silent():
    pipe = subprocess.PIPE
    with subprocess.Popen(
        [*COMMAND, "--version"], stdout=pipe, stderr=pipe, env=environment()
    ) as p:
        p.stdout.close()
        assert p.stderr.read() == b""


def test_output_is_utf8_in_any_locale():
    script = "from pumice.cli.common import use_utf8; use_utf8(); print('\\u65e5')"
    env = environment(PYTHONIOENCODING="latin-1")
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, env=env)
    assert result.stdout == "日\n".encode()

"""Runs the `pumice` command in a process of its own, as a user does."""

import os
import subprocess
import sys
from pathlib import Path

import pumice

COMMAND = [sys.executable, "-m", "pumice"]


def environment(**changes):
    """This process's environment, in which the child imports the pumice under test."""
    paths = [str(Path(pumice.__file__).parents[1]), os.environ.get("PYTHONPATH")]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths)), **changes}


def run_pumice(*arguments, stdin="", env=None, cwd=None, timeout=120):
    """Returns the finished process, with `returncode`, `stdout` and `stderr` as text."""
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        env=environment(**(env or {})),
        cwd=cwd,
        timeout=timeout,
    )


def assert_refused(result, *words):
    """The command failed with one error line, its last, which holds all of `words`."""
    assert result.returncode != 0, result.stdout
    assert "Traceback" not in result.stderr, result.stderr
    lines = result.stderr.splitlines()
    errors = [line for line in lines if line.startswith("pumice: error: ")]
    assert len(errors) == 1 and errors == lines[-1:], result.stderr
    for word in words:
        assert str(word) in errors[0], errors[0]

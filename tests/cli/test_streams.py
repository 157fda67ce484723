"""What commands do with a terminal, a full disk and piped text."""

import json
import os
import pty
import resource
import subprocess
import sys
import threading
import tty
from contextlib import ExitStack

import pytest
from support import models
from support.cli import COMMAND, environment
from tqdm import tqdm

from pumice import cli
from pumice.cli import piped
from pumice.cli.common import note, print_json, run_reporting_errors, write_file
from pumice.cli.progress import ProgressBar
from pumice.llm import Model

HOSTILE = "a\x1b]0;title\x07 \x9b2J\x7f\bb\rc\té\r\n"
SHOWN = "a\\u001b]0;title\\u0007 \\u009b2J\\u007f\\u0008b\\u000dc\té\r\n"


def written(command, on_terminal, monkeypatch):
    """All that `command` sends to stdout and stderr."""
    ours, theirs = pty.openpty() if on_terminal else os.pipe()
    if on_terminal:
        tty.setraw(theirs)
    with open(ours, "rb", buffering=0) as reader, open(theirs, "w", encoding="utf-8") as stream:
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", stream)
            patch.setattr(sys, "stderr", stream)
            run_reporting_errors(lambda: command() or 0)
        print("end", end="", file=stream, flush=True)
        content = b""
        while not content.endswith(b"end"):
            content += reader.read(1 << 16)
        return content.decode().removesuffix("end")


@pytest.mark.parametrize("say", [print, note])
def test_control_characters_are_shown_on_a_terminal_and_kept_in_a_pipe(say, monkeypatch):
    assert written(lambda: say(HOSTILE), True, monkeypatch) == SHOWN + "\n"
    assert written(lambda: say(HOSTILE), False, monkeypatch) == HOSTILE + "\n"


def test_errors_and_json_too(monkeypatch):
    def fail():
        raise ValueError("bad \x1b[2J")

    assert written(fail, True, monkeypatch) == "pumice: error: bad \\u001b[2J\n"
    shown = written(lambda: print_json(HOSTILE), True, monkeypatch)
    assert json.loads(shown) == HOSTILE and shown.rstrip().isprintable()


def test_progress_bars_still_move_the_cursor(monkeypatch):
    def draw():
        with tqdm(total=2), tqdm(total=2, leave=False), ProgressBar("Loading") as progress:
            progress(1, 2)

    monkeypatch.setenv("TERM", "xterm")
    shown = written(draw, True, monkeypatch)
    assert "\r" in shown and "Loading" in shown and "\\u00" not in shown


@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize("line", ["--version", "--help"])
def test_a_full_disk_is_one_line(line, unbuffered):
    with open("/dev/full", "w") as full:
        env = environment(PYTHONUNBUFFERED=unbuffered)
        result = subprocess.run([*COMMAND, line], stdout=full, stderr=subprocess.PIPE, env=env)
    message = b"pumice: error: Can't write to stdout: No space left on device\n"
    assert (result.returncode, result.stderr) == (1, message)


@pytest.mark.parametrize(
    "line", ["bench 4 32 32 --trace", "selftest --family matmul.int8 --report"]
)
def test_a_result_that_finds_the_disk_full_is_named(line, capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    assert cli.main([*line.split(), "/dev/full", "--device", "emulator"]) == 1
    last = capsys.readouterr().err.splitlines()[-1]
    assert last == "pumice: error: Can't write /dev/full: No space left on device"


def test_a_result_that_can_not_be_written_leaves_the_older_one(tmp_path):
    write_file(path := tmp_path / "report.json", "old")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10, before[1]))
    try:
        with pytest.raises(OSError, match=r"report\.json"):
            write_file(path, "new" * 10)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return models.save_tiny_model(tmp_path_factory.mktemp("piped"))


@pytest.fixture
def pipe(tiny, monkeypatch, capsys):
    """The writing end of stdin, and a function that gives the model's question and stderr."""

    def chat(self, messages, chat=Model.chat, **options):
        asked.append(messages[-1]["content"])
        return chat(self, messages, **options)

    def generate():
        cli.main(["generate", str(tiny), "Why?", "-n", "1", "--device", "cpu"])
        return asked, capsys.readouterr().err

    asked, (reading, writing) = [], os.pipe()
    monkeypatch.setattr(Model, "chat", chat)
    with ExitStack() as stack:
        monkeypatch.setattr(sys, "stdin", stack.enter_context(open(reading)))
        yield stack.enter_context(open(writing, "wb", buffering=0)), generate


@pytest.mark.parametrize(
    ("content", "asked"),
    [
        (b"One\ntwo\n", ["One\ntwo\n\nWhy?"]),
        ("One\r\ntwo".encode("utf-16"), ["One\ntwo\n\nWhy?"]),
        (b"\n", ["Why?"]),
        (b"\xff\xd8\xff\x00", []),
    ],
)
def test_piped_text_goes_before_the_prompt(content, asked, pipe):
    writer, generate = pipe
    with writer:
        writer.write(content)
    assert generate()[0] == asked


def test_a_slow_pipe_is_waited_for(pipe, monkeypatch):
    def text(self, text=piped.PipedText.text):
        threading.Timer(0.05, lambda: writer.write(b"Late") and writer.close()).start()
        return text(self)

    writer, generate = pipe
    monkeypatch.setattr(piped, "_START_SECONDS", 60)
    monkeypatch.setattr(piped.PipedText, "text", text)
    assert generate()[0] == ["Late\n\nWhy?"]


@pytest.mark.parametrize(("content", "question"), [(b"", "Why?"), (b"So", "So\n\nWhy?")])
def test_an_idle_pipe_is_not_waited_for(content, question, pipe, monkeypatch):
    writer, generate = pipe
    writer.write(content)
    monkeypatch.setattr(piped, "_START_SECONDS", 0.05)
    monkeypatch.setattr(piped, "_SILENT_SECONDS", 0.05)
    asked, errors = generate()
    assert asked == [question] and "unread" in errors

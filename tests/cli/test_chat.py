"""`pumice chat`: its commands, a full context, and a real terminal."""

import io
import json
import os
import pty
import select
import stat
import subprocess
from contextlib import contextmanager

import pytest
from support import models
from support.cli import COMMAND, environment

from pumice import cli
from pumice.llm import Model

SWITCH = "{% if enable_thinking is false %}<think></think>{% endif %}"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = models.save_tiny_model(tmp_path_factory.mktemp("chat"), max_position_embeddings=400)
    models.edit_json(folder / "tokenizer_config.json", chat_template=models.TEMPLATE + SWITCH)
    return folder


@pytest.fixture
def chat(tiny, capsys, monkeypatch, tmp_path):
    """Gives the messages and the options of each answer, and stderr."""

    def spy(self, messages, chat=Model.chat, **options):
        asked.append(([message["content"] for message in messages], options))
        return chat(self, messages, **options)

    def run(*lines, flags=()):
        monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
        cli.main(["chat", str(tiny), "-n", "2", "--device", "cpu", *flags])
        return asked, capsys.readouterr().err

    asked = []
    monkeypatch.setattr(Model, "chat", spy)
    monkeypatch.chdir(tmp_path)
    return run


def test_commands_never_reach_the_model_and_text_always_does(chat):
    texts = ["/etc/hosts", "/no_think", "/clear the table"]
    asked, errors = chat(
        "/help", "/hlep", "/help set", "/show info", "/load x", *texts, "/bye", "unread"
    )
    assert [messages[-1] for messages, _ in asked] == texts
    assert "top_k: " in errors and "pumice chat MODEL" in errors
    assert "/save FILE" in errors and "Did you mean /help?" in errors


def test_settings(chat):
    lines = ["/set parameter temperature 0.5", "/set nothink", '/set system "Be brief."', "a"]
    lines += ["/set top_p 7", "/set top-k x", "/set colour red", "/set temperature default"]
    ((first, one), (_, two)), errors = chat(*lines, "/set think on", "/set", "b")
    assert first == ["Be brief.", "a"]
    assert (one["temperature"], one["template_variables"]) == (0.5, {"enable_thinking": False})
    assert (two["temperature"], two["top_p"], two["top_k"]) == (None, None, None)
    assert errors.count("pumice: error") == 3 and "think: on" in errors


def test_the_oldest_turns_go_and_are_still_saved(chat, tmp_path):
    (tmp_path / "mine").write_text("mine")
    turns = [f"{index} " + "z" * 40 for index in range(12)]
    lines = [*turns, "z" * 500, "/save mine", "/save new", "last", "/save new"]
    asked, errors = chat(*lines, flags=["--system", "Stay."])
    assert 1 <= errors.count("forgets the oldest") <= 4 and errors.count("pumice: error") == 2
    system, *kept = asked[-1][0]
    assert system == "Stay." and 1 < len(kept[::2]) < 8
    assert kept[::2] == [*turns, "last"][-len(kept[::2]) :]
    saved = json.loads((tmp_path / "new").read_text("utf-8"))["messages"]
    assert [message["content"] for message in saved[1::2]] == [*turns, "last"]
    assert (tmp_path / "mine").read_text() == "mine"


@contextmanager
def terminal(*arguments):
    """Gives a function that types some keys, and waits until the screen shows a text."""
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    command = [*COMMAND, "chat", *map(str, arguments), "-n", "3", "--device", "cpu"]

    def keys(typed, awaited):
        os.write(ours, typed.encode())
        shown = b""
        while b"\x1b[?2004h" not in shown.partition(awaited.encode())[2]:  # the next prompt
            assert select.select([ours], [], [], 120)[0], shown
            shown += os.read(ours, 4096)

    with subprocess.Popen(command, env=environment(TERM="xterm"), **streams) as process:
        try:
            keys("", "/help")
            yield keys
            os.write(ours, b"\x04")
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


def test_in_a_terminal(tiny, tmp_path):
    with terminal(tiny) as keys:
        keys("\x1b[200~marked\r/bye\rpaste\x1b[201~\r", "measured on cpu")
        keys("plain\r  paste é\r", "tokens at")
        keys("dropped\x03", "leaves")
        keys("two\x1b\rlines\r", "tokens at")
        keys('"""in\r/bye\rquotes"""\r', "tokens at")
        keys("/set top_k many\r", "error")
        keys(f"/save {tmp_path}/one\r", "Saved")
    messages = json.loads((tmp_path / "one").read_text("utf-8"))["messages"]
    typed = ["marked\n/bye\npaste", "plain\n  paste é", "two\nlines", "in\n/bye\nquotes"]
    assert [message["content"] for message in messages[::2]] == typed
    history = os.path.join(os.environ["XDG_STATE_HOME"], "pumice/chat_history")
    assert stat.S_IMODE(os.stat(history).st_mode) == 0o600
    with terminal(tiny) as keys:
        keys("new\r", "tokens at")
        os.remove(tmp_path / "one")
        keys("\x1b[A\x1b[A\r", "Saved")
    assert "new" in (tmp_path / "one").read_text("utf-8")

"""`generate`, `chat` and `verify`."""

import contextlib
import functools
import io
import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from support import models
from support.cli import COMMAND, assert_refused, environment, run_pumice

from pumice import cli, llm
from pumice.cli.common import note
from pumice.cli.progress import ProgressBar

EMULATOR = ("--device", "emulator")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A tiny model that never ends an answer by itself."""
    folder = models.save_tiny_model(tmp_path_factory.mktemp("[red]"), max_position_embeddings=9000)
    models.edit_json(folder / "generation_config.json", eos_token_id=models.VOCABULARY - 1)
    return folder


@pytest.fixture
def run(capsys, monkeypatch):
    """Like `run_pumice`, but within this process, which is quicker."""

    def run(*arguments, stdin=b"", device="emulator"):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin))))
        capsys.readouterr()
        status = cli.main([*map(str, arguments), "--device", device])
        return subprocess.CompletedProcess(arguments, status, *capsys.readouterr())

    return run


def test_generate_answers_on_stdout_and_says_where_it_ran():
    result = run_pumice("generate", models.SMOLLM2, "What is the capital of France?", *EMULATOR)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("The capital of France is Paris.")
    [line] = [line for line in result.stderr.splitlines() if models.SMOLLM2 + " (" in line]
    assert "w8a8" in line and "emulat" in line


def test_generate_gives_what_the_library_gives_in_any_locale(tiny):
    options = {"max_new_tokens": 40, "temperature": 2.0, "top_k": 200, "top_p": 0.95, "seed": 3}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    result = run_pumice(
        "generate", tiny, "東京 [/b]", "--system=Sé", *flags, *EMULATOR, env=ascii_locale
    )
    messages = [{"role": "system", "content": "Sé"}, {"role": "user", "content": "東京 [/b]"}]
    text = "".join(
        token.text for token in llm.load(tiny, device="emulator").chat(messages, **options)
    )
    assert not text.isascii()
    assert result.stdout.splitlines() == (text + "\n").splitlines()
    assert str(tiny) in result.stderr and "Cut off after 40 tokens" in result.stderr


@pytest.mark.parametrize("device", models.EMULATORS)
def test_the_line_about_the_device_agrees_with_the_counts(device, tiny, run):
    short, long = (run("generate", tiny, "hi", "-n", n, "--json", device=device) for n in (1, 9))
    macs = [json.loads(result.stdout)["counted_npu_macs"] for result in (short, long)]
    assert ("decoding is placed on the CPU" in long.stderr) == (macs[0] == macs[1])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_piped_chat_reads_text_as_windows_saves_it(encoding, tiny, run):
    def answers(stdin):
        return run("chat", tiny, "-n", 4, "--temperature", 0, stdin=stdin, device="cpu").stdout

    assert answers("é\r\ntwo".encode(encoding)) == answers("é\ntwo\n".encode()) != answers(b"e")


def test_generate_raw_from_stdin_as_json(tiny, run):
    stdin = "the é\r\nisland\r\n".encode("utf-16")
    result = json.loads(run("generate", tiny, "-", "--raw", "-n", 3, "--json", stdin=stdin).stdout)
    tokens = llm.load(tiny, device="emulator").generate("the é\nisland", 3)
    assert result["token_ids"] == [token.id for token in tokens]
    assert (result["finish_reason"], result["emulated"]) == ("length", True)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["hi", "--quant", "q4"], ["w8a8, w4a8 or f16", "q4"]),
        (["hi", "--top-p", "2"], ["top_p"]),
        (["hi", "--stop", ""], ["stop string"]),
        (["hi", "--raw", "--system", "x"], ["--raw"]),
        ([""], ["empty"]),
        (["\x01" * 9000, "--raw"], ["9001 tokens", "9000"]),
        ([], ["PROMPT"]),
    ],
)
def test_generate_refuses_bad_input(arguments, words, tiny, run):
    assert_refused(run("generate", tiny, *arguments), *words)


def test_non_finite_logits_fail_the_command(tiny, tmp_path, run):
    folder = shutil.copytree(tiny, tmp_path / "model")
    models.edit_tensors(folder, lambda tensors: tensors["model.embed_tokens.weight"].fill_(np.nan))
    result = run("generate", folder, "hi")
    assert_refused(result, "non-finite")
    assert result.stdout == ""
    assert_refused(run("verify", folder), "non-finite")


def test_a_failed_submit_in_mid_answer_fails_the_command(tiny, run, monkeypatch):
    whole = run("generate", tiny, "hi", "-n", 40).stdout
    chat = llm.Model.chat

    def chat_until_a_fault(model, *arguments, **options):
        for index, token in enumerate(chat(model, *arguments, **options)):
            yield token
            if index == 10:
                model.device._machine.faults.wedged = True

    monkeypatch.setattr(llm.Model, "chat", chat_until_a_fault)
    result = run("generate", tiny, "hi", "-n", 40)
    assert_refused(result)
    assert 1 < len(result.stdout) < len(whole) and whole.startswith(result.stdout[:-1])


def test_chat_reuses_earlier_turns_and_outlives_an_overflow(tiny, run):
    lines = ["\ufeffhello", "", "\x01" * 9000, "again", "/clear", "hello", "/exit", "unread"]
    result = run("chat", tiny, "-n", 4, "--json", stdin="\r\n".join(lines).encode())
    first, second, third = map(json.loads, result.stdout.rstrip("\n").split("\n"))
    assert first["prompt_tokens"] <= second["cached_tokens"] < second["prompt_tokens"] < 100
    assert (third["prompt_tokens"], third["text"]) == (first["prompt_tokens"], first["text"])
    assert_refused(result, "9000")


def test_ctrl_c_stops_the_answer_and_not_the_chat(tiny, tmp_path):
    tiny = shutil.copytree(tiny, tmp_path / "model")
    models.edit_json(tiny / "generation_config.json", suppress_tokens=[models.END])
    keyboard, terminal = pty.openpty()
    command = [*COMMAND, "chat", tiny, "-n", "8000", "--temperature=1", "--seed=0", *EMULATOR]
    pipes = {"stdin": terminal, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    # A shell starts background jobs with SIGINT ignored, and children inherit that.
    restore = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        command, env=environment(), bufsize=0, preexec_fn=restore, **pipes
    ) as chat:
        try:
            for _ in range(2):
                os.write(keyboard, b"hello\n")
                assert chat.stdout.read(1)
                chat.send_signal(signal.SIGINT)
                endings = (line for line in chat.stderr if re.search(b"Stopped|Cut off", line))
                assert b"Stopped." in next(endings)
                chat.stdout.read(1 << 20)
            os.write(keyboard, b"/exit\n")
            assert chat.wait(30) == 0
        finally:
            chat.kill()
            os.close(keyboard)
            os.close(terminal)


def test_ctrl_c_held_down_costs_one_answer(tiny, run, monkeypatch):
    def pressing(function):
        def pressed(*arguments):
            signal.raise_signal(signal.SIGINT)
            return function(*arguments)

        return pressed

    monkeypatch.setattr(ProgressBar, "__call__", pressing(ProgressBar.__call__))
    monkeypatch.setattr(ProgressBar, "__exit__", pressing(ProgressBar.__exit__))
    monkeypatch.setattr("pumice.cli.chat.note", pressing(note))
    monkeypatch.setattr("pumice.cli.models.ProgressBar", lambda label: contextlib.nullcontext())
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        result = run("chat", tiny, stdin=b"one\ntwo\n")
    finally:
        after = signal.signal(signal.SIGINT, before)
    assert (result.returncode, result.stderr.count("Stopped.")) == (0, 2)
    assert after is signal.default_int_handler


def test_chat_refuses_utf16_lines(tiny, run):
    result = run("chat", tiny, "-n", 2, stdin=b"one\0\n")
    assert result.returncode == 1 and not result.stdout
    assert "not UTF-8" in result.stderr


@pytest.mark.parametrize("stream", ["stdin", "stdout", "stderr"])
def test_a_closed_standard_stream_is_an_empty_one(stream, tiny, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("hello\n"))
    monkeypatch.setattr(sys, stream, None)
    assert cli.main(["chat", str(tiny), "-n", "2", *EMULATOR]) == 0
    getattr(sys, stream).close()


def test_verify_agrees_with_transformers(tiny, tmp_path, run):
    text = "the capital of the island, é\n" * 9
    (tmp_path / "a.txt").write_text(text, "utf-8-sig", newline="\r\n")
    result = json.loads(run("verify", tiny, tmp_path / "a.txt", "--json").stdout)
    ids = models.transformers_tokenizer(tiny)(text, return_tensors="pt").input_ids
    theirs = models.transformers_model(tiny)(ids, labels=ids)
    ours, exact = llm.load(tiny, device="emulator").logits(ids[0]), theirs.logits[0].numpy()
    assert result["tokens"] == ids.numel()
    assert result["reference_perplexity"] == pytest.approx(float(theirs.loss.exp()), rel=1e-4)
    assert result["perplexity"] == pytest.approx(result["reference_perplexity"], rel=0.05)
    assert result["mean_kl"] == pytest.approx(models.mean_kl(ours, exact), rel=1e-2)
    assert result["top1_agreement"] == (ours.argmax(-1) == exact.argmax(-1)).mean()


def test_verify_has_a_text_of_its_own(tiny, run):
    output = run("verify", tiny, "--quant", "f16", "--max-tokens", 520).stdout
    assert "520 tokens of the built-in text" in output
    assert float(output.split("KL divergence")[1].split()[0]) < 1e-4


@pytest.mark.parametrize(
    ("content", "words"),
    [(None, "No such file"), (b" \n", "fewer than 2"), (b"a\ncaf\xe9", "line 2"), (b"ab\0", "NUL")],
)
def test_verify_refuses_a_bad_text(content, words, tiny, tmp_path, run):
    if content is not None:
        (tmp_path / "a.txt").write_bytes(content)
    assert_refused(run("verify", tiny, tmp_path / "a.txt"), "a.txt", words)


def test_progress_is_a_bar_on_a_terminal_and_rare_lines_elsewhere(capsys, monkeypatch):
    seconds = iter([0, 4, 5, 6])
    with monkeypatch.context() as patch:
        patch.setattr("time.monotonic", lambda: next(seconds))
        progress = ProgressBar("Reading")
        for done in range(1, 5):
            progress(done, 4)
    assert capsys.readouterr() == ("", "Reading: 50%, about 8 s left\n")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    with ProgressBar("Reading") as progress:
        progress(1, 4)
    assert "━" in capsys.readouterr().err


@pytest.mark.parametrize("command", [["generate", "Hi"], ["chat"]])
def test_the_models_own_limit_comes_before_the_commands(command, tiny, tmp_path, run):
    def length(*flags):
        words = [command[0], folder, *command[1:], "--json", *flags]
        return len(json.loads(run(*words, stdin=b"Hi\n", device="cpu").stdout)["token_ids"])

    folder = shutil.copytree(tiny, tmp_path / "model")
    models.edit_json(folder / "generation_config.json", max_new_tokens=3)
    assert (length(), length("-n", 5)) == (3, 5)


def test_chat_refuses_an_endless_line_unread(tiny, run, monkeypatch):
    monkeypatch.setattr("pumice.cli.keyboard.MAX_TEXT_BYTES", 100)
    assert_refused(run("chat", tiny, stdin=b"a" * 999, device="cpu"), "A line on stdin")

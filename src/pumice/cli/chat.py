"""`pumice chat`: a conversation, a line at a time. An interrupt or an error costs one answer."""

import contextlib
import io
import json
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, cast

import typer

from pumice.cli import models
from pumice.cli.common import DeviceOption, JsonOption, note, print_json, report_error
from pumice.cli.interrupts import Interrupts
from pumice.cli.progress import ProgressBar
from pumice.errors import ContextOverflowError, PumiceError

if TYPE_CHECKING:
    from pumice.llm import Model


def command(
    name: models.ModelArgument,
    system: models.SystemOption = None,
    max_new_tokens: models.MaxNewTokensOption = None,
    temperature: models.TemperatureOption = None,
    top_k: models.TopKOption = None,
    top_p: models.TopPOption = None,
    repetition_penalty: models.RepetitionPenaltyOption = None,
    seed: models.SeedOption = None,
    stop: models.StopOption = None,
    schema: models.SchemaOption = None,
    adapter: models.AdapterOption = None,
    quant: models.QuantOption = None,
    calibration: models.CalibrationOption = None,
    share_8bit: models.ShareOption = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Talk with a language model.

    Ctrl-C stops an answer, /clear starts afresh, and /exit or Ctrl-D leaves.
    """
    options = models.answer_options(
        stop,
        schema,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
    )
    failed = False
    with (
        models.loaded(
            name, quant, device, adapter, calibration=calibration, share_8bit=share_8bit
        ) as (model, folder),
        Interrupts() as interrupts,
    ):
        options = models.with_limit(options, folder, 2048)
        messages = models.opening(system)
        # A model that can't chat says so before the user types anything.
        model.encode_chat([*messages, {"role": "user", "content": "Hello"}])
        for line in _lines(interrupts):
            if line.strip() == "/exit":
                break
            if line.strip() == "/clear":
                messages = models.opening(system)
            elif line.strip():
                failed |= not _try_turn(model, messages, line, options, as_json, interrupts)
    if failed:
        raise typer.Exit(1)


def _try_turn(
    model: "Model",
    messages: list[dict[str, str]],
    line: str,
    options: dict[str, Any],
    as_json: bool,
    interrupts: Interrupts,
) -> bool:
    """Adds a question and its answer to `messages`, or reports why not and returns False."""
    try:
        question = {"role": "user", "content": models.typed_text(line)}
        with ProgressBar("Reading the prompt") as progress:
            generation = model.chat([*messages, question], progress=progress, **options)
            answer = models.Answer(generation, echo=not as_json)
            with contextlib.suppress(KeyboardInterrupt):
                interrupts.allowing(answer.run)
    except ContextOverflowError as error:
        report_error(ContextOverflowError(f"{error} /clear forgets the earlier turns."))
        return False
    except (PumiceError, ValueError) as error:
        report_error(error)
        return False
    if generation.finish_reason is None:
        note("Stopped.")
    if generation.finish_reason or answer.text:
        messages += [question, {"role": "assistant", "content": answer.text}]
    if as_json:
        print_json(models.device_facts(model) | answer.facts())
    return True


def _lines(interrupts: Interrupts) -> Iterator[str]:
    if not sys.stdin.isatty():
        if isinstance(sys.stdin, io.TextIOWrapper):
            start = interrupts.allowing(cast(io.BufferedReader, sys.stdin.buffer).peek)
            encoding = json.detect_encoding(start)
            sys.stdin.reconfigure(encoding=encoding, errors="surrogateescape", newline=None)
        limit = models.MAX_TEXT_BYTES
        while line := interrupts.allowing(lambda: sys.stdin.readline(limit + 1)):
            if len(line) > limit:
                raise ValueError(f"A line on stdin is larger than {limit >> 20} MiB. Shorten it.")
            yield line.rstrip("\n")
        return
    if isinstance(sys.stdin, io.TextIOWrapper):  # a stray byte costs its line, not the chat
        sys.stdin.reconfigure(errors="surrogateescape")
    # Importing readline gives input() line editing and history.
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401
    note("Ctrl-C stops an answer, /clear starts afresh, and /exit or Ctrl-D leaves.")
    while True:
        try:
            yield interrupts.allowing(_ask)
        except KeyboardInterrupt:
            note("\nCtrl-D or /exit leaves.")
        except EOFError:
            note("")
            return


def _ask() -> str:
    if sys.stdout.isatty():
        return input("> ")
    print("> ", end="", file=sys.stderr, flush=True)
    return input()

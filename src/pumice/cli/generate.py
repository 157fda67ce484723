"""`pumice generate`: one prompt, one answer."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from pumice.cli import models
from pumice.cli.common import DeviceOption, JsonOption, note, print_json
from pumice.cli.progress import ProgressBar


@contextmanager
def _collecting_rarely() -> Iterator[None]:
    """Imports and compiling make many objects that last, which collections would only walk."""
    usual = gc.get_threshold()
    gc.set_threshold(200_000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


@_collecting_rarely()
def command(
    name: models.ModelArgument,
    prompt: Annotated[
        str, typer.Argument(metavar="PROMPT", help="The prompt, or - to read it from stdin.")
    ],
    system: models.SystemOption = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the prompt as it is, with no chat template.")
    ] = False,
    max_new_tokens: models.MaxNewTokensOption = None,
    temperature: models.TemperatureOption = None,
    top_k: models.TopKOption = None,
    top_p: models.TopPOption = None,
    repetition_penalty: models.RepetitionPenaltyOption = None,
    seed: models.SeedOption = None,
    stop: models.StopOption = None,
    schema: models.SchemaOption = None,
    think: models.ThinkOption = None,
    ignore_eos: Annotated[
        bool, typer.Option("--ignore-eos", help="Go on past the model's end token.")
    ] = False,
    draft: models.DraftOption = "lookup",
    adapter: models.AdapterOption = None,
    quant: models.QuantOption = None,
    calibration: models.CalibrationOption = None,
    share_8bit: models.ShareOption = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Answer a prompt with a language model.

    The prompt goes through the model's chat template, if it has one. Text that is piped in goes
    before it. A prompt that starts with - goes last, after --.
    """
    from pumice.cli.piped import PipedText

    if raw and (system is not None or think is not None):
        raise ValueError("--system and --think need the chat template, which --raw turns off.")
    options = models.answer_options(
        stop,
        schema,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        ignore_eos=ignore_eos,
    )
    text = _read_prompt(prompt)
    piped = None if prompt == "-" else PipedText()
    with (
        models.loaded(
            name, quant, device, adapter, calibration=calibration, share_8bit=share_8bit, warm=False
        ) as (model, folder),
        models.drafting(draft, model) as options["draft"],
        ProgressBar("Reading the prompt") as progress,
    ):
        options = models.with_limit(options, folder, 512)
        if piped and (before := piped.text().rstrip("\n")).strip():
            note(f"The prompt starts with {len(before)} characters from stdin.")
            text = f"{before}\n\n{text}"
        if raw or (folder.template is None and system is None and not think):
            generation = model.generate(text, progress=progress, **options)
        else:
            messages = [*models.opening(system), {"role": "user", "content": text}]
            options["template_variables"] = models.thinking(model, think)
            generation = model.chat(messages, progress=progress, **options)
        answer = models.Answer(generation, echo=not as_json, cold=model)
        answer.run()
        if as_json:
            print_json({"model": name} | models.device_facts(model) | answer.facts())


def _read_prompt(prompt: str) -> str:
    from pumice.store.decoding import read_user_text

    if prompt == "-":
        # As with the shell's $(...), the newline that ends the input is no part of the text.
        text = read_user_text(sys.stdin.buffer, "The prompt on stdin").rstrip("\n")
    else:
        text = models.typed_text(prompt)
    if not text:
        raise ValueError("The prompt is empty. Give some text.")
    return text

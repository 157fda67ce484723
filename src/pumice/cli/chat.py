"""`pumice chat`: a conversation, a turn at a time. An interrupt or an error costs one answer."""

import contextlib
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from pumice.cli import models
from pumice.cli.common import DeviceOption, JsonOption, note, print_json, report_error
from pumice.cli.interrupts import Interrupts
from pumice.cli.progress import ProgressBar
from pumice.errors import PumiceError

if TYPE_CHECKING:
    from pumice.cli.conversation import Conversation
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
    think: models.ThinkOption = None,
    history: Annotated[
        bool, typer.Option(help="Keep what you type, for the arrow keys in later chats.")
    ] = True,
    draft: models.DraftOption = "lookup",
    adapter: models.AdapterOption = None,
    quant: models.QuantOption = None,
    calibration: models.CalibrationOption = None,
    share_8bit: models.ShareOption = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Talk with a language model.

    /help lists the commands. Ctrl-C stops an answer, and /bye or Ctrl-D leaves.
    """
    from pumice.cli import keyboard
    from pumice.cli.conversation import Conversation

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
        models.drafting(draft, model) as options["draft"],
        Interrupts() as interrupts,
    ):
        options, is_typed = models.with_limit(options, folder, 2048), sys.stdin.isatty()
        conversation = Conversation(model, system, options, think, shows_speed=is_typed)
        typed = keyboard.typed_turns(interrupts, history)
        for line in typed if is_typed else keyboard.piped_turns(interrupts):
            try:
                if line.strip() and not conversation.obeys(text := models.typed_text(line)):
                    _answer(model, conversation, text, as_json, interrupts)
            except (PumiceError, ValueError) as error:
                report_error(error)
                failed = not is_typed  # a person has seen the error, and gone on
            if conversation.is_over:
                break
    if failed:
        raise typer.Exit(1)


def _answer(
    model: "Model",
    conversation: "Conversation",
    question: str,
    as_json: bool,
    interrupts: Interrupts,
) -> None:
    messages, options = conversation.messages_for(question), conversation.options
    with ProgressBar("Reading the prompt") as progress:
        variables = conversation.variables
        generation = model.chat(
            messages, template_variables=variables, progress=progress, **options
        )
        answer = models.Answer(generation, echo=not as_json)
        with contextlib.suppress(KeyboardInterrupt):
            interrupts.allowing(answer.run)
    if generation.finish_reason is None:
        note("Stopped.")
    if generation.finish_reason or answer.text:
        conversation.add(question, answer.text)
    facts = answer.facts()
    if as_json:
        print_json(models.device_facts(model) | facts)
    elif conversation.shows_speed and facts["measured_tokens_per_second"]:
        count, used = len(facts["token_ids"]), generation.prompt_tokens
        note(
            f"[{count} tokens at {facts['measured_tokens_per_second']:.1f}/s, the first after "
            f"{facts['measured_seconds_to_first_token']:.1f} s, measured on {model.device.name}; "
            f"context {used + count} of {model.context_length}]"
        )

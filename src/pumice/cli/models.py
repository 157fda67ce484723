"""What the model commands share: their options, loading, and printing an answer."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pumice.cli.common import note
from pumice.cli.progress import ProgressBar

if TYPE_CHECKING:
    from pumice.llm import Generation, Model
    from pumice.llm.calibration import Calibration
    from pumice.llm.folder import Folder


_UNPACKED = "A Hugging Face folder, a GGUF file, OWNER/MODEL or OWNER/REPO:QUANT on the Hub"
ModelArgument = Annotated[
    str,
    typer.Argument(metavar="MODEL", help=f"{_UNPACKED}, or a pack."),
]
UnpackedModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help=f"{_UNPACKED}.")]
QuantOption = Annotated[
    str | None,
    typer.Option(
        "--quant", metavar="w8a8|w4a8|f16", help="The precision. Default: a pack's own, or w8a8."
    ),
]
CalibrationOption = Annotated[
    str | None,
    typer.Option(
        "--calibration", metavar="FILE", help="Text to calibrate w4a8 on. Default: its own samples."
    ),
]
ShareOption = Annotated[
    float | None,
    typer.Option(
        "--share-8bit", metavar="0..1", help="The share of w4a8's weights that stay at 8 bits."
    ),
]
AdapterOption = Annotated[
    str | None,
    typer.Option("--adapter", metavar="DIR", help="A LoRA adapter's folder or Hub name."),
]
SystemOption = Annotated[
    str | None, typer.Option("--system", metavar="TEXT", help="The system prompt.")
]
MaxNewTokensOption = Annotated[
    int | None,
    typer.Option(
        "--max-new-tokens",
        "-n",
        metavar="N",
        min=0,
        help="The most tokens in an answer. Default: the model's, else 512, or 2048 in a chat.",
    ),
]
TemperatureOption = Annotated[
    float | None, typer.Option("--temperature", "--temp", help="0 is greedy. Default: the model's.")
]
TopKOption = Annotated[
    int | None, typer.Option("--top-k", help="Sample among this many tokens; 0 for all.")
]
TopPOption = Annotated[
    float | None, typer.Option("--top-p", help="Sample among this share of the probability.")
]
RepetitionPenaltyOption = Annotated[
    float | None, typer.Option("--repetition-penalty", help="Above 1, discourages repeats.")
]
SeedOption = Annotated[
    int | None, typer.Option("--seed", metavar="N", min=0, help="Makes sampling repeat.")
]
StopOption = Annotated[
    list[str] | None,
    typer.Option("--stop", metavar="TEXT", help="End the answer before this. May repeat."),
]
DraftOption = Annotated[
    str,
    typer.Option(
        "--draft", metavar="lookup|none|MODEL", help="What guesses tokens ahead. It changes none."
    ),
]
SchemaOption = Annotated[
    str | None,
    typer.Option(
        "--schema", metavar="FILE|JSON", help="A JSON Schema that the answer's text must fit."
    ),
]
ThinkOption = Annotated[
    bool | None,
    typer.Option("--think/--no-think", help="Switch a model's thinking on or off."),
]


def typed_text(text: str) -> str:
    """Text from the command line or the keyboard. What the locale can't decode must be UTF-8."""
    from pumice.store.decoding import decode_text

    if "\0" in text or any("\udc80" <= character <= "\udcff" for character in text):
        return decode_text(os.fsencode(text), "What you typed")
    return text


def opening(system: str | None) -> list[dict[str, str]]:
    """The messages before the user's first."""
    return [] if system is None else [{"role": "system", "content": typed_text(system)}]


def thinking(model: "Model", think: bool | None) -> dict[str, Any]:
    """The template's variables for `--think`."""
    from pumice.llm.model import chat_of

    if think is None:
        return {}
    if (template := chat_of(model).template).reads("enable_thinking"):
        return {"enable_thinking": think}
    if think != template.can_think:
        habit = "doesn't think" if think else "always thinks"
        raise ValueError(f"This model {habit}: its chat template has no switch for that.")
    return {}


def _read_schema(given: str) -> Any:
    from pumice.llm.schemas import enforceable
    from pumice.store.decoding import read_user_text

    if given.lstrip().startswith("{"):
        source, text = "--schema", typed_text(given)
    else:
        with open(given, "rb") as file:
            source, text = given, read_user_text(file, given)
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{source} is not valid JSON: {error}.") from None
    enforceable(schema)
    return schema


def answer_options(stop: list[str] | None, schema: str | None, **options: Any) -> dict[str, Any]:
    """The arguments of `Model.generate`, checked before any time is spent on loading."""
    from pumice.llm.sampling import Sampling
    from pumice.llm.text.stream import check_stops

    names = ("temperature", "top_k", "top_p", "repetition_penalty")
    Sampling().overridden(**{name: options[name] for name in names})
    options["schema"] = None if schema is None else _read_schema(schema)
    return options | {"stop": check_stops([typed_text(text) for text in stop or ()])}


def with_limit(options: dict[str, Any], folder: "Folder", default: int) -> dict[str, Any]:
    """Limits an answer to `default` tokens, unless the user or the model has set a limit."""
    rules = folder.rules
    is_set = options["max_new_tokens"] is not None or rules.max_new_tokens or rules.max_length
    return options if is_set else options | {"max_new_tokens": default}


def calibration_of(quant: str | None, file: str | None, share_8bit: float | None) -> "Calibration":
    """Checks the options that choose a precision."""
    from pumice.llm.calibration import Calibration
    from pumice.llm.packs.matrices import check_quant

    check_quant(quant)
    return Calibration.read(quant, file, share_8bit, ProgressBar)


@contextmanager
def loaded(
    name: str,
    quant: str | None,
    device: str | None,
    adapter: str | None = None,
    *,
    calibration: str | None = None,
    share_8bit: float | None = None,
    task: str = "generate",
    warm: bool = True,
    cache_bytes: int | None = None,
) -> Iterator[tuple["Model", "Folder"]]:
    """Loads a model, and says what runs where. `warm` compiles decoding before it is needed."""
    from pumice.llm.folder import open_folder
    from pumice.llm.model import Model, engine_of, origin_of
    from pumice.llm.pack_cache import finish_writes
    from pumice.runtime.opening import open_device

    chosen = calibration_of(quant, calibration, share_8bit)
    with open_device(device) as npu:
        folder = open_folder(name, adapter, wait=False)
        folder.require_task(task)
        with ProgressBar("Loading weights") as progress:
            model = Model(folder, quant, npu, progress, cache_bytes, chosen)
        folder, cached = origin_of(model)
        title = name if adapter is None else f"{name} with {adapter}"
        size = f"{model.weight_bytes / 1e6:.0f} MB{' from the cache' if cached else ''}"
        note(f"{title} ({model.quant}, {size}) on {npu.describe()}")
        note_expansion(folder, model.quant, share_8bit)
        if warm and task == "generate":
            before = npu.stats.npu_macs
            engine_of(model).warm_up()
            _note_placement(model, before)
        yield model, folder
    finish_writes()


@contextmanager
def drafting(name: str, model: "Model") -> Iterator["Model | str | None"]:
    """What `--draft` names, as `generate` takes it. A model is loaded on `model`'s device."""
    from pumice.llm import load

    if name in ("lookup", "none"):
        yield None if name == "none" else name
        return
    with ProgressBar("Loading the draft model") as progress:
        draft = load(name, device=model.device, progress=progress)
    with draft:
        model.generate([0], 0, draft=draft)  # which computes nothing, but refuses a wrong draft
        yield draft


def note_expansion(folder: "Folder", quant: str, share_8bit: float | None) -> None:
    """A quantised file often takes more memory than its size suggests."""
    from pumice.llm.footprint import weight_memory
    from pumice.store.checkpoint import Checkpoint

    if isinstance(source := folder.checkpoint, Checkpoint) and source.stored_as:
        stored, packed = source.file_bytes(), weight_memory(folder, quant, share=share_8bit)
        how = "keep their own codes" if folder.kept_formats(quant) else "are expanded and packed"
        note(
            f"Its {source.stored_as} ({stored / 1e6:.0f} MB on disk) {how} as "
            f"{quant}, which takes {packed / 1e6:.0f} MB of memory with the embedding."
        )


def _note_placement(model: "Model", macs_before_decoding: int) -> None:
    """The compiler gives decoding to the CPU where that is the faster."""
    if model.device.cores and model.device.stats.npu_macs == macs_before_decoding:
        note("Prompts run on the NPU, but decoding is placed on the CPU.")


def device_facts(model: "Model") -> dict[str, Any]:
    """What ran where. The counts are of everything since the model was loaded."""
    device, stats = model.device, model.device.stats
    counts = {"counted_npu_macs": stats.npu_macs, "counted_cpu_macs": stats.cpu_macs}
    return {"quant": model.quant, "device": device.name, "emulated": device.emulated} | counts


class Answer:
    """Collects a generation, and prints its text as it comes if `echo` is set.

    `cold` is its model, if that has yet to decode: the second token then waits for the compiler.
    """

    def __init__(self, generation: "Generation", echo: bool, cold: "Model | None" = None) -> None:
        self.text = ""
        self._generation = generation
        self._echo = echo
        self._cold = cold
        self._ids: list[int] = []
        self._times: list[float] = []
        self._started = time.perf_counter()

    def run(self) -> None:
        macs = 0
        try:
            for token in self._generation:
                self._times.append(time.perf_counter())
                if self._cold and not self._ids:
                    macs = self._cold.device.stats.npu_macs
                self._ids.append(token.id)
                self.text += token.text
                if self._echo:
                    print(token.text, end="", flush=True)
        finally:
            if self._echo and self.text:
                print(flush=True)
        if self._cold and len(self._ids) > 1:
            _note_placement(self._cold, macs)
        if self._echo and self._generation.finish_reason == "length":
            note(f"Cut off after {len(self._ids)} tokens, by --max-new-tokens or a full context.")

    def facts(self) -> dict[str, Any]:
        """The answer and its counts. Its times are measured on this machine."""
        times = self._times
        steady = times[1:] if self._cold and len(times) > 2 else times
        rate = (len(steady) - 1) / (steady[-1] - steady[0]) if len(steady) > 1 else None
        return {
            "text": self.text,
            "token_ids": self._ids,
            "finish_reason": self._generation.finish_reason or "interrupted",
            "prompt_tokens": self._generation.prompt_tokens,
            "cached_tokens": self._generation.cached_tokens,
            "measured_seconds_to_first_token": times[0] - self._started if times else None,
            "measured_tokens_per_second": rate,
        }

"""`pumice bench`: the NPU's speed beside the CPU's, and on a board a refit of the timing model."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pumice.cli import models, onnx_files, subjects
from pumice.cli.common import DeviceOption, JsonOption, note, print_json, write_file

if TYPE_CHECKING:
    from pumice.board.bench.matmuls import Case
    from pumice.host.executor import Event
    from pumice.runtime.device import Device

    Runs = dict[str, list[Event]]

_EMULATED = (
    "Board times are predictions. The measured ones are of the emulator and the CPU of this "
    "machine, and say nothing of a board."
)


def command(
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="M K N | MODEL", help="A matmul's sizes, or a model."),
    ] = None,
    dtype: subjects.DtypeOption = None,
    quant: subjects.QuantOption = None,
    share_8bit: models.ShareOption = None,
    prompt: subjects.PromptOption = None,
    context: subjects.ContextOption = None,
    cores: subjects.CoresOption = None,
    trace: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a timeline for ui.perfetto.dev.")
    ] = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure a matmul or a model on the NPU and on the CPU.

    With no subject it runs four matmuls, and on a board it stores a refit of the timing model.
    After a MODEL.onnx may come the shapes of its free inputs, such as 1x3x48x320.
    """
    from pumice.board.bench import matmuls, perfetto
    from pumice.board.bench.board import Watch
    from pumice.driver.linux import LinuxSystem
    from pumice.runtime.opening import open_device, resolve

    words = words or []
    if onnx_files.is_onnx(words):
        subjects.refuse_options("an ONNX file", dtype=dtype, quant=quant, share_8bit=share_8bit)
        subjects.refuse_options("an ONNX file", prompt=prompt, context=context, trace=trace)
    elif subjects.is_model(words):
        subjects.refuse_options("a model", dtype=dtype)
    else:
        subjects.refuse_options(
            "a matmul", quant=quant, share_8bit=share_8bit, prompt=prompt, context=context
        )
        cases = _cases(words, dtype)
    if resolve(device) == "cpu":
        raise ValueError("bench measures the CPU beside an NPU: use --device auto or emulator")
    if resolve(device) == "daemon":
        raise ValueError("bench times the NPU's own jobs, not the daemon's: use --device auto")
    if trace and (trace.is_dir() or not trace.parent.is_dir()):
        raise ValueError(f"can't write {trace}: give --trace a file in a folder that exists")

    runs: Runs = {}
    with open_device(device, cores) as npu:
        if onnx_files.is_onnx(words):
            return onnx_files.bench(words, npu, as_json)
        facts: dict[str, Any] = {"device": npu.describe(), "emulated": npu.emulated}
        board = None if npu.emulated else Watch(LinuxSystem(), npu, note)
        if subjects.is_model(words):
            facts |= _model(npu, words[0], quant, share_8bit, prompt, context, runs, bool(trace))
        else:
            facts["matmuls"] = matmuls.beside_cpu(npu, cases, runs, note)
        facts |= board.facts(refit=not words) if board else {}
    if facts["emulated"]:
        facts["note"] = _EMULATED
    (print_json if as_json else _print)(facts)
    if trace:
        write_file(trace, json.dumps(perfetto.trace(runs, facts["device"])))
    if facts.get("kernel_faults"):
        raise typer.Exit(1)


def _cases(words: list[str], dtype: str | None) -> list["Case"]:
    from pumice.board.bench.matmuls import SUITE, Case

    if not words:
        subjects.refuse_options("the standard matmuls", dtype=dtype)
        return list(SUITE)
    shape = subjects.sizes(words, "M K N")
    return [Case(subjects.precision(dtype, shape[1]), *shape)]


def _model(
    npu: "Device",
    name: str,
    quant: str | None,
    share_8bit: float | None,
    prompt: int | None,
    context: int | None,
    runs: "Runs",
    traced: bool,
) -> dict[str, Any]:
    from pumice.llm.folder import open_folder
    from pumice.llm.measure import speed
    from pumice.llm.measure.prediction import predict
    from pumice.llm.model import Model, formats_of
    from pumice.runtime.device import backend_of
    from pumice.runtime.opening import open_device

    calibration, formats = models.calibration_of(quant, None, share_8bit), {}
    folder = open_folder(name)
    quant = folder.quant(quant)
    prompt, context = subjects.lengths(
        prompt, context, folder.decoder.context_length, speed.DECODED
    )

    def measured(device: "Device", traced: bool) -> speed.Speeds:
        note(f"Measuring {name} on {device.describe()}")
        with Model(folder, quant, device, calibration=calibration) as model:
            formats.update(formats_of(model))
            return speed.measure(model, prompt, context, traced=traced)

    with open_device("cpu") as cpu:  # first, since closing it frees its copy of the weights
        on_cpu = measured(cpu, False)
    on_npu = measured(npu, traced)
    runs |= on_npu.runs
    predicted = predict(folder.decoder, formats, backend_of(npu).target, prompt, context)
    facts = {"model": name, "quant": quant, "error": speed.verify(on_npu.logits, on_cpu.logits)}
    return facts | {
        phase: {
            "tokens": tokens,
            "measured_tokens_per_second": getattr(on_npu, phase),
            "measured_cpu_tokens_per_second": getattr(on_cpu, phase),
            "predicted_tokens_per_second": getattr(predicted, phase).tokens_per_second,
        }
        for phase, tokens in (("prefill", prompt), ("decode", context))
    }


def _print(facts: dict[str, Any]) -> None:
    print(f"On {facts['device']}" + (f", in {facts['soc']}" if "soc" in facts else ""))
    npu = "emulator" if facts["emulated"] else "NPU"
    rows: list[tuple[str, ...]]
    headings = (f"{npu}, measured", "CPU, measured", "board, predicted")
    if "model" in facts:
        rows = [("tokens/s", *headings)]
        for phase, title in (("prefill", "prefill of"), ("decode", "decode after")):
            tokens, *speeds = facts[phase].values()
            rows.append((f"{title} {tokens}", *(f"{speed:.1f}" for speed in speeds)))
        checked = f"The logits are within {facts['error']:.2g} of the CPU's"
    else:
        rows = [("ms a call (on the device)", *headings), *map(_row, facts["matmuls"])]
        checked = "Sampled results match float64"
    for title, *cells in rows:
        print(f"{title:<26}" + "".join(f"{cell:>21}" for cell in cells))
    print(f"{checked}, and the control fails.")
    if facts["emulated"]:
        print(facts["note"])
    if "kernel_faults" in facts:
        faults = facts["kernel_faults"]
        print(f"Kernel faults meanwhile: {'unknown without root' if faults is None else faults}")
    if "calibration" in facts:
        _print_calibration(facts["calibration"], facts["refit_stored_in"])


def _row(facts: dict[str, Any]) -> tuple[str, str, str, str]:
    ms = {name: f"{value / 1000:.3f}" for name, value in facts.items() if name.endswith("_us")}
    return (
        f"{facts['dtype']} {'x'.join(map(str, facts['shape']))}",
        f"{ms['measured_call_us']} ({ms['measured_device_us']})",
        ms["measured_cpu_us"],
        f"{ms['predicted_call_us']} ({ms['predicted_device_us']})",
    )


def _print_calibration(found: dict[str, Any], path: str | None) -> None:
    print(
        f"The smallest job takes {found['smallest_job_us']:.0f} us from submit to return.\n"
        f"The NPU streams {found['npu_rate_alone']:.1f} GB/s, "
        f"and {found['npu_rate_beside_cpu']:.1f} while the CPU copies.\n"
        f"The CPU copies {found['cpu_rate_alone']:.1f} GB/s, "
        f"and {found['cpu_rate_beside_npu']:.1f} while the NPU streams.\n"
        f"The timing model's median error here is {found['published_model_error']:.0%}, "
        f"and {found['refit_error']:.0%} after a refit."
    )
    unstored = "The refit is not stored, as the times are unsteady: stop other work and try again."
    print(f"The planner now uses the refit, stored in {path}" if path else unstored)

"""`pumice plan`: how a matmul or a model would run on a board, without running it."""

import dataclasses
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pumice.cli import models, onnx_files, subjects
from pumice.cli.common import JsonOption, note, print_json

if TYPE_CHECKING:
    from pumice.compiler.target import Target

_MHZ = (10, 2000)
_LAYOUTS = ("cubes", "rows")


def command(
    words: Annotated[
        list[str], typer.Argument(metavar="M K N | MODEL", help="A matmul's sizes, or a model.")
    ],
    dtype: subjects.DtypeOption = None,
    tile: Annotated[
        str | None,
        typer.Option(metavar="ROWS,K,COLUMNS", help="Price this tile instead of searching."),
    ] = None,
    layout: Annotated[
        str | None,
        typer.Option(metavar="cubes|rows", help="With --tile: how tasks write. Default: cubes."),
    ] = None,
    quant: subjects.QuantOption = None,
    share_8bit: models.ShareOption = None,
    prompt: subjects.PromptOption = None,
    context: subjects.ContextOption = None,
    sequences: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, max=16, help="Decode so many at once. Default: 1."),
    ] = None,
    cores: subjects.CoresOption = None,
    driver: Annotated[
        str | None, typer.Option(metavar="rknpu|rocket", help="Default: rknpu.")
    ] = None,
    mhz: Annotated[
        float | None, typer.Option(metavar="F", help="Default: 1000, or 200 under rocket.")
    ] = None,
    device: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Take this device's driver, clock, self-test and refit."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Predict the schedule and speed of a matmul or a model.

    A matmul's B is resident. A model needs only its config.json. After a MODEL.onnx may come the
    shapes of its free inputs, such as 1x3x48x320.
    """
    target = _target(device, driver, cores, mhz)
    facts: dict[str, Any] = {"kind": "predicted", "driver": target.driver}
    facts |= {"mhz": target.profile.mhz, "cores": len(target.cores), "refit": bool(target.fitted)}
    if onnx_files.is_onnx(words):
        subjects.refuse_options("an ONNX file", dtype=dtype, tile=tile, layout=layout, quant=quant)
        subjects.refuse_options(
            "an ONNX file",
            share_8bit=share_8bit,
            prompt=prompt,
            context=context,
            sequences=sequences,
        )
        facts |= onnx_files.plan(words, target)
    elif subjects.is_model(words):
        subjects.refuse_options("a model", dtype=dtype, tile=tile, layout=layout)
        facts |= _model(target, words[0], quant, share_8bit, prompt, context, sequences or 1)
    else:
        subjects.refuse_options(
            "a matmul", share_8bit=share_8bit, prompt=prompt, context=context, sequences=sequences
        )
        facts |= _matmul(target, subjects.sizes(words, "M K N"), dtype, quant, tile, layout)
    if as_json:
        print_json(facts)
        return
    source = "this board's refit" if target.fitted else "published timings"
    print(
        f"Predicted from {source}, for {target.driver} at {target.profile.mhz:g} MHz "
        f"on {len(target.cores)} core(s)"
    )
    if onnx_files.is_onnx(words):
        return onnx_files.print_plan(facts)
    (_print_model if "model" in facts else _print_matmul)(facts)


def _target(
    device: str | None, driver: str | None, cores: int | None, mhz: float | None
) -> "Target":
    from pumice.compiler.target import Target
    from pumice.driver.discovery import DRIVERS

    if device is not None:
        from pumice.runtime.device import backend_of
        from pumice.runtime.opening import open_device

        subjects.refuse_options("a given --device", driver=driver, mhz=mhz)
        if device == "cpu":
            raise ValueError("plan is for the NPU: drop --device, or measure with `pumice bench`")
        if device == "daemon":
            raise ValueError(
                "plan reads the NPU's own settings, not the daemon's: use --device auto"
            )
        with open_device(device, cores) as npu:
            return backend_of(npu).target
    if driver not in (None, *DRIVERS):
        raise ValueError(f"--driver must be {' or '.join(DRIVERS)}, not {driver!r}")
    if mhz is not None and not _MHZ[0] <= mhz <= _MHZ[1]:
        raise ValueError(f"--mhz must be from {_MHZ[0]} to {_MHZ[1]}, not {mhz:g}")
    return Target(driver or "rknpu", tuple(range(cores or 3)), mhz or 0)


def _matmul(
    target: "Target",
    shape: tuple[int, int, int],
    dtype: str | None,
    quant: str | None,
    tile: str | None,
    layout: str | None,
) -> dict[str, Any]:
    from pumice.compiler import pricing
    from pumice.compiler.planner import Problem
    from pumice.graph.formats import Format, format_of
    from pumice.host.types import Precision
    from pumice.isa.geometry import Workload

    if quant is None:
        format = Format.plain(subjects.precision(dtype, shape[1]))
    else:
        subjects.refuse_options("a matmul with --quant", dtype=dtype)
        format = format_of(Precision.FLOAT32.dtype, quant)
    precision, (m, k, n) = format.precision, shape
    problem = Problem(m, k, n, depth_unit=format.depth_unit)
    if layout not in (None, *_LAYOUTS):
        raise ValueError(f"--layout must be {' or '.join(_LAYOUTS)}, not {layout!r}")
    int8_rows = format.activations.precision is not precision
    form = pricing.form_of(target, precision, rows_layout=layout == "rows", int8_rows=int8_rows)
    if tile is None:
        subjects.refuse_options("a search without --tile", layout=layout)
        schedule = pricing.searched(target, form, problem)
    else:
        schedule = pricing.given(target, form, problem, subjects.sizes([tile], "--tile"))
    warnings = pricing.objections(schedule)
    for warning in warnings:
        note(f"pumice would not run this schedule: {warning}")
    work = Workload(precision, m * k * n, 0, precision.nbytes(k * n), 0)
    return {
        "shape": shape,
        "dtype": format.name,
        "tile": schedule.tile[1:],
        "split": schedule.split,
        "cores_used": len(schedule.boxes),
        "layouts": [schedule.form.input_layout.value, schedule.form.output_layout.value],
        **schedule.cost._asdict(),
        "cpu_us": target.profile.on_cpu(work),
        "warnings": warnings,
    }


def _print_matmul(facts: dict[str, Any]) -> None:
    (m, k, n), (source, result) = facts["shape"], facts["layouts"]
    tile = " x ".join(map(str, facts["tile"]))
    print(f"matmul        {facts['dtype']} {m} x {k} x {n}")
    print(f"schedule      tiles of {tile}, split by {facts['split']} over {facts['cores_used']}")
    print(f"layouts       {source} in, {result} out")
    print(f"bound         {facts['bound']}")
    for name in ("device_us", "call_us", "cpu_us"):
        print(f"{name:<13} {facts[name]:.1f} ({2 * m * k * n / facts[name] / 1e6:.3g} TOPS)")
    for name in ("tasks", "submits", "weight_bytes"):
        print(f"{name:<13} {facts[name]}")


def _model(
    target: "Target",
    name: str,
    quant: str | None,
    share_8bit: float | None,
    prompt: int | None,
    context: int | None,
    sequences: int,
) -> dict[str, Any]:
    from pumice.llm.folder import read_outline
    from pumice.llm.measure.prediction import predict

    models.calibration_of(quant, None, share_8bit)
    config, quant, formats = read_outline(name, quant, share_8bit)
    widths = (config.hidden_size, config.intermediate_size, config.heads * config.head_dim)
    if max(config.vocab_size, *widths) > subjects.MAX_SIDE:
        raise ValueError(f"{name} has a matrix side beyond {subjects.MAX_SIDE}: check config.json")
    lengths = subjects.lengths(prompt, context, config.context_length, 1)
    prediction = predict(config, formats, target, *lengths, sequences)
    return {"model": name, "quant": quant} | dataclasses.asdict(prediction)


def _print_model(facts: dict[str, Any]) -> None:
    from pumice.llm.measure.prediction import MOST_MEMORY, SLOW_SUBMIT_US

    weights, memory, reach = (
        f"{facts[name] / 2**30:.2f} GiB"
        for name in ("weight_bytes", "memory_bytes", "addressable_bytes")
    )
    print(f"model    {facts['model']} ({facts['quant']}), with {weights} of weights")
    if facts["fits"]:
        print(f"fits     yes, given {memory} of free memory")
        growth = f"{facts['kv_bytes_per_token'] / 1024:.1f} KiB"
        growth += " each"
        if facts["window"]:
            later = facts["kv_bytes_per_token_past_window"] / 1024
            growth += f", and {later:.1f} KiB past the window of {facts['window']}"
        print(f"context  up to {facts['longest_context']} tokens, at {growth}")
    elif facts["memory_bytes"] > MOST_MEMORY:
        print(f"fits     no: it needs {memory}, and no board has over {MOST_MEMORY >> 30} GiB")
    else:
        longest = facts["longest_context"]
        print(f"fits     no: the KV cache's address space of {reach} holds {longest} tokens")
    sequences = facts["decode"]["tokens"]
    several = f" in each of {sequences} sequences, in total" if sequences > 1 else ""
    for name, what in (
        ("prefill", f"a prompt of {facts['prefill']['tokens']}"),
        ("decode", f"a context of {facts['decode']['context']}{several}"),
    ):
        speed = facts[name]
        print(
            f"{name:<8} {speed['tokens_per_second']:.1f} tokens/s for {what}, or "
            f"{speed['tokens_per_second_at_slow_submits']:.1f} at {SLOW_SUBMIT_US:g} us a submit\n"
            f"{'':<8} {speed['device_us'] / 1000:.1f} ms on the NPU and "
            f"{speed['host_us'] / 1000:.1f} ms on the CPU; "
            f"{speed['tasks']} tasks in {speed['submits']} submits"
        )
        if overlapped := speed["tokens_per_second_with_overlap"]:
            print(f"{'':<8} at most {overlapped:.1f} tokens/s, a bound, as CPU and NPU overlap")
        if read := speed["host_bytes_read_per_token"]:
            written = speed["host_bytes_written_per_token"]
            print(
                f"{'':<8} the CPU reads {read / 1e6:.2f} MB and writes {written / 1e6:.2f} MB "
                "for each token, counted"
            )

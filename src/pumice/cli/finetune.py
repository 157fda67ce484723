"""`pumice finetune`: trains a language model on the user's text."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from pumice.cli import models
from pumice.cli.common import DeviceOption, JsonOption, note, print_json, require_packages


def _count(flag: str, meaning: str, least: int = 1, most: int = 1 << 30) -> Any:
    return typer.Option(flag, metavar="N", min=least, max=most, help=meaning)


def command(
    name: models.UnpackedModelArgument,
    data: Annotated[
        Path,
        typer.Argument(
            metavar="DATA", help="Text, JSON, CSV, TSV or Parquet, or a folder of them."
        ),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="The folder for the result.")
    ],
    columns: Annotated[
        str | None,
        typer.Option(
            "--columns", metavar="prompt=A,completion=B", help="The columns to learn from."
        ),
    ] = None,
    full: Annotated[
        bool, typer.Option("--full", help="Train every weight, not a LoRA adapter.")
    ] = False,
    rank: Annotated[int, _count("--rank", "The adapter's rank.", most=1024)] = 16,
    epochs: Annotated[float, typer.Option("--epochs", help="Passes over the data.")] = 3,
    steps: Annotated[int | None, _count("--steps", "Steps, in place of --epochs.")] = None,
    batch_size: Annotated[int, _count("--batch-size", "Examples at a time.")] = 4,
    accumulate: Annotated[int, _count("--accumulate", "Batches in a step.")] = 1,
    learning_rate: Annotated[
        float | None, typer.Option("--learning-rate", help="Default: 2e-4, or 2e-5 with --full.")
    ] = None,
    max_length: Annotated[int, _count("--max-length", "The most tokens in an example.", 2)] = 512,
    held_out: Annotated[
        float, typer.Option("--held-out", help="The share of examples that only measure the loss.")
    ] = 0.1,
    raw: Annotated[
        bool, typer.Option("--raw", help="Join prompts and completions with no chat template.")
    ] = False,
    seed: Annotated[int, _count("--seed", "Decides the split, the order and the start.", 0)] = 0,
    recompute: Annotated[
        bool, typer.Option("--recompute", help="Save memory by gradient checkpointing.")
    ] = False,
    save_every: Annotated[int, _count("--save-every", "Steps between checkpoints.")] = 25,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an earlier run's files in DIR.")
    ] = False,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Fine-tune a language model on your data.

    Each row has "text", "messages", or "prompt" and "completion", or is in Alpaca's or ShareGPT's
    form. The same command resumes a run that was stopped.
    """
    require_packages("Fine-tuning", "torch", "transformers", "peft", "accelerate", "pyarrow")
    from pumice.torch.finetune.job import Job, finetune
    from pumice.torch.finetune.recipe import Recipe

    usual_rate = 2e-5 if full else 2e-4
    recipe = Recipe(
        full=full,
        rank=rank,
        epochs=epochs,
        steps=steps,
        batch_size=batch_size,
        accumulate=accumulate,
        learning_rate=usual_rate if learning_rate is None else learning_rate,
        max_length=max_length,
        held_out=held_out,
        raw=raw,
        seed=seed,
        recompute=recompute,
        save_every=save_every,
    )
    job = Job(name, data.expanduser(), output.expanduser(), recipe, overwrite, device, columns)
    summary = finetune(job, note)
    if summary and as_json:
        print_json(summary)
    elif summary:
        _print_summary(summary)


def _print_summary(summary: dict[str, Any]) -> None:
    from pumice.torch.finetune.ownership import PLOT

    model, output, settings = summary["model"], summary["output"], summary["settings"]
    print(f"steps          {summary['steps']}")
    for title, curve in (("training", summary["loss"]), ("held-out", summary["held_out_loss"])):
        change = f"{curve[0][1]:.4f} -> {curve[-1][1]:.4f}" if curve else "no example is held out"
        print(f"{title} loss  {change}")
    print(f"plot           {Path(output, PLOT)}")
    words = [output] if settings["full"] else [model, "--adapter", output]
    words += ["--raw"] if settings["raw"] else []
    print(f"use it         pumice generate {shlex.join(words)} PROMPT")

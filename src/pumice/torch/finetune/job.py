"""One run of `pumice finetune`, from its checks to its result. Quick refusals come first."""

import contextlib
import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from pumice.host import threads
from pumice.runtime.opening import open_device
from pumice.store.hub import find_folder, plain_name
from pumice.store.small import read_json
from pumice.torch.finetune import output as files
from pumice.torch.finetune import ownership
from pumice.torch.finetune.base import Base
from pumice.torch.finetune.data import read_data
from pumice.torch.finetune.examples import Encoder, Examples
from pumice.torch.finetune.output import Output, writing
from pumice.torch.finetune.plot import loss_plot
from pumice.torch.finetune.recipe import Recipe
from pumice.torch.finetune.team import Team
from pumice.torch.install import offload


@dataclasses.dataclass(frozen=True)
class Job:
    model: str
    data: Path
    output: Path
    recipe: Recipe
    overwrite: bool
    device: str | None
    columns: str | None = None


def finetune(job: Job, note: Callable[[str], None]) -> dict[str, Any] | None:
    """Returns the summary, in the first process."""
    output = Output(job.output)
    with Team() as team, contextlib.ExitStack() as resources:
        resources.callback(output.release)
        note = note if team.rank == 0 else lambda _: None
        device = resources.enter_context(team.together(lambda: open_device(job.device)))
        base, recipe, examples, settings = team.together(lambda: _prepare(job, team))
        _check_agreement(team.gather(settings))
        settings["model"] = str(base.folder.resolve())
        team.on_each_board(lambda: output.claim(settings, job.overwrite, base.weights))
        _describe(job, recipe, examples, note)

        from pumice.torch.finetune import training  # transformers takes seconds to import

        torch.set_num_threads(min(torch.get_num_threads(), threads.count()))
        model = offload(team.together(lambda: training.load_model(base, recipe)), device)
        trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
        note(f"Training {trained:,} parameters of {job.model} on {device.describe()}")
        curves = training.train(model, recipe, examples, output, team, note)
        summary = {
            "format": files.FORMAT,
            "model": job.model,
            "output": str(job.output),
            "device": device.name,
            "emulated": device.emulated,
            "settings": settings,
            "trained_parameters": trained,
            "examples": len(examples.training),
            "held_out_examples": len(examples.held_out),
            "cut_lines": examples.cut_lines,
            "steps": curves.training[-1][0],
            "loss": curves.training,
            "held_out_loss": curves.held_out,
        }

        def save() -> None:
            with writing(output.staging):
                staging = output.new_staging()
                training.save_model(model, job.model, staging)
                _write_the_rest(staging, base.text_files() if recipe.full else {}, summary)
                output.publish(settings)

        team.on_each_board(save)
    return summary if team.rank == 0 else None


def _prepare(job: Job, team: Team) -> tuple[Base, Recipe, Examples, dict[str, Any]]:
    if job.output.resolve().is_relative_to(job.data.resolve()):
        raise ValueError(f"{job.output} is inside the data. Choose another folder for the output.")
    data = read_data(job.data, job.columns)
    folder = find_folder(plain_name(job.model))
    if folder.resolve() == job.output.resolve():
        raise ValueError(f"{job.output} is the model's own folder. Choose another for the output.")
    base = Base(folder)
    config = read_json(base.files / "config.json")
    context = config.get("max_position_embeddings") or config.get("n_positions")
    recipe = job.recipe
    if isinstance(context, int) and 2 <= context < recipe.max_length:
        recipe = dataclasses.replace(recipe, max_length=context)
    encoder = Encoder(base.files, recipe.max_length, recipe.raw)
    examples = encoder.examples(data, recipe.held_out, recipe.seed)
    settings = recipe.decisive() | {"data": data.digest[:16], "processes": team.size}
    return base, recipe, examples, settings | {"base": base.digest()[:16]}


def _check_agreement(everyones: list[dict[str, Any]]) -> None:
    for rank, settings in enumerate(everyones):
        if settings != everyones[0]:
            raise ValueError(
                f"Rank {rank} differs from rank 0 in {files.differences(settings, everyones[0])}. "
                "Give every board the same model, data and options."
            )


def _describe(job: Job, recipe: Recipe, examples: Examples, note: Callable[[str], None]) -> None:
    targets = sum(example.targets for example in examples.training)
    note(
        f"{job.data}: {len(examples.training):,} example(s) with {targets:,} tokens to learn, "
        f"and {len(examples.held_out)} held out"
    )
    if examples.cut_lines:
        note(
            f"{len(examples.cut_lines)} conversation(s) are longer than {recipe.max_length} tokens "
            "(--max-length) and are learnt in parts, "
            f"the first on line {examples.cut_lines[0]}"
        )


def _write_the_rest(staging: Path, copies: dict[str, bytes], summary: dict[str, Any]) -> None:
    for name, content in copies.items():
        (staging / name).parent.mkdir(exist_ok=True)
        (staging / name).write_bytes(content)
    plot = loss_plot(summary["loss"], summary["held_out_loss"])
    (staging / ownership.PLOT).write_text(plot, "utf-8")
    summary["files"] = ownership.digests(staging, ownership.files_in(staging))
    (staging / ownership.SUMMARY).write_text(json.dumps(summary) + "\n", "utf-8")

"""Loads, trains and saves the model, with transformers' Trainer and PEFT."""

import math
import os
import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import peft
import torch
import transformers

from pumice.errors import ModelError
from pumice.torch.finetune.base import Base
from pumice.torch.finetune.examples import Example, Examples, collate
from pumice.torch.finetune.output import Output, write_failure, writing
from pumice.torch.finetune.recipe import Recipe
from pumice.torch.finetune.team import Team

_EVALUATIONS = 4  # beside the one before the first step
_WARMUP = 0.05
_SECONDS_BETWEEN_LINES = 3.0


class Curves(NamedTuple):
    """Losses by step."""

    training: list[tuple[int, float]]
    held_out: list[tuple[int, float]]


def load_model(base: Base, recipe: Recipe) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    transformers.set_seed(recipe.seed)
    model = base.load()
    if recipe.full:
        return model
    config = peft.LoraConfig(
        r=recipe.rank,
        lora_alpha=2 * recipe.rank,
        target_modules="all-linear",
        task_type="CAUSAL_LM",
        fan_in_fan_out=any(isinstance(m, transformers.Conv1D) for m in model.modules()),
    )
    return peft.get_peft_model(model, config)


def save_model(model: Any, base: str, folder: Path) -> None:
    if not isinstance(model, peft.PeftModel):
        model.save_pretrained(folder)
        return
    name = os.path.abspath(base) if os.path.isdir(base) else base
    config = model.active_peft_config
    config.base_model_name_or_path = name
    config.target_modules = sorted(config.target_modules)  # so that every run writes the same bytes
    model.save_pretrained(str(folder), save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # PEFT's empty form for a model card


def train(
    model: Any,
    recipe: Recipe,
    examples: Examples,
    output: Output,
    team: Team,
    note: Callable[[str], None],
) -> Curves:
    """Trains, from the last checkpoint that every board has."""
    step = max(set.intersection(*team.gather(output.whole_steps())), default=None)
    team.on_each_board(lambda: output.keep_only(step))
    if step:
        note(f"Resuming after step {step}")
    batch = partial(collate, longest=recipe.max_length)
    held_out = partial(_held_out_loss, model, examples.held_out, batch, recipe.batch_size, team)
    keep = _Keep(output, team)
    trainer = _Trainer(
        model,
        _arguments(recipe, output),
        data_collator=batch,
        train_dataset=examples.training,
        callbacks=[_Watch(held_out if examples.held_out else None, note), keep],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    try:
        trainer.train(resume_from_checkpoint=str(output.checkpoint(step)) if step else None)
    except Exception as error:
        if keep.saving and (failure := write_failure(keep.saving, error)):
            shutil.rmtree(keep.saving, ignore_errors=True)  # which gives its room back
            team.gather(str(failure))  # the others wait for it in `on_save`
            raise failure from error
        raise
    history = trainer.state.log_history
    keys = ("loss", "held_out_loss")
    return Curves(*([(row["step"], row[key]) for row in history if key in row] for key in keys))


class _Trainer(transformers.Trainer):  # type: ignore[misc]
    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        """transformers' own warm-up starts at a rate of 0, with which a step changes nothing."""
        steps = num_training_steps
        warm_up = min(math.ceil(_WARMUP * steps), steps - 1)
        self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(
            optimizer or self.optimizer,
            lambda done: min((done + 1) / (warm_up + 1), (steps - done) / (steps - warm_up)),
        )
        return self.lr_scheduler


def _arguments(recipe: Recipe, output: Output) -> transformers.TrainingArguments:
    is_renamed = hasattr(transformers.TrainingArguments, "activation_checkpointing")
    options: dict[str, Any] = {
        "activation_checkpointing" if is_renamed else "gradient_checkpointing": recipe.recompute
    }
    return transformers.TrainingArguments(
        output_dir=str(output.work),
        use_cpu=True,
        num_train_epochs=recipe.epochs,
        max_steps=recipe.steps or -1,
        per_device_train_batch_size=recipe.batch_size,
        gradient_accumulation_steps=recipe.accumulate,
        optim="adamw_torch_fused",
        learning_rate=recipe.learning_rate,
        seed=recipe.seed,
        logging_steps=1,
        logging_nan_inf_filter=False,
        disable_tqdm=True,
        report_to="none",
        save_steps=recipe.save_every,
        save_on_each_node=True,
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        ddp_find_unused_parameters=False,
        **options,
    )


@torch.no_grad()
def _held_out_loss(
    model: Any, examples: list[Example], batch: Callable[..., Any], size: int, team: Team
) -> float:
    """The mean over tokens, where the Trainer's own is a mean of batches."""
    model.eval()
    own, total = sorted(examples[team.rank :: team.size], key=lambda e: len(e.ids)), 0.0
    for start in range(0, len(own), size):
        part = own[start : start + size]
        total += model(**batch(part)).loss.item() * sum(example.targets for example in part)
    return sum(team.gather(total)) / sum(example.targets for example in examples)


class _Watch(transformers.TrainerCallback):  # type: ignore[misc]
    """Reports progress. Held-out losses join the Trainer's history, which checkpoints keep."""

    def __init__(self, held_out: Callable[[], float] | None, note: Callable[[str], None]) -> None:
        self._held_out = held_out
        self._note = note
        self._first_step, self._started, self._last_line = 0, 0.0, -math.inf

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not state.global_step:
            self._evaluate(state)
        self._first_step, self._started = state.global_step, time.monotonic()

    def on_log(self, args: Any, state: Any, control: Any, **details: Any) -> None:
        logs, step, now = details["logs"], state.global_step, time.monotonic()
        if "loss" not in logs:
            return
        _check_finite(logs["loss"] + logs.get("grad_norm", 0), step)
        is_last = step == state.max_steps
        if is_last or now - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line, pace = now, (now - self._started) / (step - self._first_step)
            left = f", about {math.ceil(pace * (state.max_steps - step) / 60)} min left"
            self._note(
                f"Step {step} of {state.max_steps}: loss {logs['loss']:.4f}, "
                f"{pace:.1f} s a step{'' if is_last else left}"
            )
        if is_last or step % math.ceil(state.max_steps / _EVALUATIONS) == 0:
            self._evaluate(state)

    def _evaluate(self, state: Any) -> None:
        if self._held_out:
            loss, step = self._held_out(), state.global_step
            _check_finite(loss, step)
            state.log_history.append({"step": step, "held_out_loss": loss})
            self._note(f"Held-out loss at step {step}: {loss:.4f}")


def _check_finite(value: float, step: int) -> None:
    if not math.isfinite(value):
        cure = "Lower --learning-rate." if step > 1 else "Check that the model's weights are sound."
        raise ModelError(f"The loss or its gradient is not finite at step {step}. {cure}")


class _Keep(transformers.TrainerCallback):  # type: ignore[misc]
    """A checkpoint replaces the one before only when it is whole on every board."""

    def __init__(self, output: Output, team: Team) -> None:
        self._output = output
        self._team = team
        self.saving: Path | None = None
        """The checkpoint that the Trainer is writing."""

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step >= state.max_steps:  # the result itself is saved next
            control.should_save = False
        if control.should_save:
            self.saving = self._output.checkpoint(state.global_step)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.saving, step = None, state.global_step
        self._team.together(lambda: None)  # each process writes its own random state
        with writing(self._output.checkpoint(step)):
            self._team.on_each_board(lambda: self._output.mark_whole(step))
        self._team.on_each_board(lambda: self._output.keep_only(step))

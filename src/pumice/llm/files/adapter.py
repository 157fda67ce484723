"""A PEFT LoRA adapter, merged into each tensor of a checkpoint as that is read.

The model then runs as fast as without it. Whatever in an adapter is not a sum `W + scale * B @ A`
or a tensor saved whole is refused, since leaving it out would give wrong text.
"""

import math
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pumice.errors import ModelError
from pumice.host.types import Shape
from pumice.llm.files.checkpoint import Checkpoint
from pumice.llm.files.rows import CheckpointRows
from pumice.llm.files.settings import Settings
from pumice.llm.files.small import is_present, reading_found_files
from pumice.llm.files.stamps import stamp

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"

_CURE = "Merge it with PEFT's merge_and_unload(), save that model and use it instead."
_VARIANTS = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "layer_replication",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "target_parameters",
    "ensure_weight_tying",
    "arrow_config",
    "kasa_config",
    "monteclora_config",
)
# The other initialisations alter the base model, whose altered weights the adapter doesn't hold.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")


class Adapted(Checkpoint):
    """`base` as the adapter in `folder` changes it. `tensors` are those that the model reads."""

    @reading_found_files()
    def __init__(
        self,
        base: Checkpoint,
        folder: str | os.PathLike[str],
        tensors: Iterable[tuple[str, Shape]],
    ) -> None:
        vars(self).update(vars(base))
        self._path = _check_folder(folder)
        self.stamps = base.stamps | {self._path / CONFIG_FILE: stamp(self._path / CONFIG_FILE)}
        self._settings = _read_settings(self._path / CONFIG_FILE)
        self._adapter = Checkpoint(self._path, WEIGHTS_FILE)
        self.stamps |= self._adapter.stamps
        self._whole: dict[str, str] = {}
        self._factors: dict[str, tuple[str, str, float]] = {}
        shapes = dict(tensors)
        for name in self._adapter.full_names:
            self._take(name, shapes)
        if not self._whole and not self._factors:
            raise ModelError(f"{self._path / WEIGHTS_FILE} holds no tensors. Save it again.")

    def dtype(self, name: str) -> np.dtype[Any]:
        if name in self._factors:
            return np.dtype(np.float32)
        whole = self._whole.get(name)
        return self._adapter.dtype(whole) if whole else super().dtype(name)

    def mapped(self, name: str) -> NDArray[Any]:
        whole = self._whole.get(name)
        tensor = self._adapter.mapped(whole) if whole else super().mapped(name)
        if name not in self._factors:
            return tensor
        a, b, scale = self._factors[name]
        change = (scale * self._adapter.float32(b)) @ self._adapter.float32(a)
        merged = tensor.astype(np.float32)
        merged += change.T if a.endswith("embedding_A") else change
        return merged

    def table(self, name: str) -> CheckpointRows | NDArray[Any]:
        if name in self._factors:
            return self.mapped(name)  # the merged sum, which is in memory
        return self.mapped(name).copy() if name in self._whole else super().table(name)

    def _is_laid_out_as_read(self) -> bool:
        same_settings = Settings.read(self._path / CONFIG_FILE).values == self._settings.values
        both = super()._is_laid_out_as_read() and self._adapter._is_laid_out_as_read()
        return same_settings and both

    def _take(self, name: str, shapes: dict[str, Shape]) -> None:
        factor = _FACTOR.fullmatch(name)
        target = f"{factor[1]}.weight" if factor else name.replace(".base_layer.", ".")
        if target not in shapes or (factor and len(shapes[target]) != 2):
            raise ModelError(
                f"The adapter in {self._path} has '{name}', for which the model has no place. "
                f"{self._its_model()}"
            )
        if not factor:
            self._require(name, shapes[target])
            self._whole[target] = name
            return
        module, is_embedding = factor[1], bool(factor[3])
        a, b = (
            f"{module}.lora_embedding_{side}" if is_embedding else f"{module}.lora_{side}.weight"
            for side in "AB"
        )
        outputs, inputs = shapes[target][:: -1 if is_embedding else 1]
        path = self._adapter.full_names[name].removeprefix("base_model.model.")
        rank, scale = self._rank_and_scale(path.rpartition(".lora_")[0])
        self._require(a, (rank, inputs))
        self._require(b, (outputs, rank))
        self._factors[target] = (a, b, scale)

    def _rank_and_scale(self, module: str) -> tuple[int, float]:
        settings = self._settings
        ranks, alphas = settings.section("rank_pattern"), settings.section("alpha_pattern")
        key = _matching_key(ranks, module)
        rank = ranks.count(key) if key else settings.count("r", 8)
        key = _matching_key(alphas, module)
        alpha = alphas.number(key) if key else settings.number("lora_alpha", 8)
        return rank, alpha / (math.sqrt(rank) if settings.flag("use_rslora") else rank)

    def _require(self, name: str, shape: Shape) -> None:
        if name not in self._adapter:
            raise ModelError(f"The adapter in {self._path} lacks '{name}'. Save it again.")
        if self._adapter.shape(name) != shape:
            raise ModelError(
                f"The adapter in {self._path} has '{name}' of shape "
                f"{list(self._adapter.shape(name))}, but the model and {CONFIG_FILE} call for "
                f"{list(shape)}. {self._its_model()}"
            )
        self._adapter.require([(name, shape)])

    def _its_model(self) -> str:
        named = self._settings.values.get("base_model_name_or_path")
        return f"Use the model that it was trained on{f', {named}' if named else ''}."


def _check_folder(folder: str | os.PathLike[str]) -> Path:
    path = Path(os.path.expanduser(folder))
    if not os.fspath(folder) or not path.is_dir():
        raise ModelError(f"There is no folder '{folder}'. Give the one that holds {CONFIG_FILE}.")
    if is_present(path / "config.json") and not is_present(path / CONFIG_FILE):
        raise ModelError(f"{path} is a whole model, not an adapter. Give it as the model.")
    if is_present(path / "adapter_model.bin") and not is_present(path / WEIGHTS_FILE):
        raise ModelError(
            f"{path} has only pickled weights (adapter_model.bin). "
            "Load it in PEFT and call save_pretrained() to convert them."
        )
    for name in (CONFIG_FILE, WEIGHTS_FILE):
        if not is_present(path / name):
            raise ModelError(f"{path} has no {name}. Give the folder of a finished PEFT adapter.")
    return path


def _read_settings(path: Path) -> Settings:
    settings = Settings.read(path)
    values = settings.values
    if values.get("peft_type") != "LORA":
        raise ModelError(f"{path}: peft_type is {values.get('peft_type')}, not LORA. {_CURE}")
    refused = [key for key in _VARIANTS if values.get(key)]
    if values.get("init_lora_weights", True) not in _PLAIN_STARTS:
        refused.append(f"init_lora_weights={values['init_lora_weights']}")
    if refused:
        raise ModelError(f"{path}: pumice can't apply an adapter with {refused[0]}. {_CURE}")
    return settings


def _matching_key(patterns: Settings, module: str) -> str | None:
    """PEFT's patterns are regular expressions for the end of a module's path."""
    try:
        return next((k for k in patterns.values if re.fullmatch(rf"(.*\.)?({k})", module)), None)
    except re.error as error:
        raise ModelError(f"{patterns.source} has a bad pattern ({error}). Correct it.") from None

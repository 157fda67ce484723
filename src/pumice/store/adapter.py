"""Reads a PEFT LoRA adapter, and works out what it does to each tensor of its base model.

An adapter may save a tensor whole, add a product of two factors to it, or replace the rows of some
tokens. Anything else is refused, since leaving it out would give wrong text.
"""

import math
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from pumice.errors import ModelError
from pumice.host.types import Shape
from pumice.store.checkpoint import Checkpoint
from pumice.store.merging import Adapted, Change, Factors, Tokens
from pumice.store.settings import Settings
from pumice.store.small import Place, is_present, read_small_files
from pumice.store.spellings import Part

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"

_EMBEDDING, _HEAD = _TOKEN_TABLES = ("embed_tokens.weight", "lm_head.weight")
_MERGE = "Merge it with PEFT's merge_and_unload(), save that model and use it instead."
_OFFLOAD = "PEFT can't merge it either: load it in PEFT, and run it with pumice.torch.offload."
_VARIANTS = {
    "use_dora": _MERGE,
    "use_qalora": _OFFLOAD,
    "use_bdlora": _MERGE,
    "lora_bias": _MERGE,
    "layer_replication": _OFFLOAD,
    "alora_invocation_tokens": _OFFLOAD,
    "arrow_config": _OFFLOAD,
    "kasa_config": _MERGE,
    "monteclora_config": _MERGE,
}
_UNMERGEABLE_TYPES = re.compile(r".*(PROMPT|PREFIX).*|P_TUNING|CPT|CARTRIDGE|XLORA|POLY")
# The other initialisations alter the base model, whose altered weights the adapter doesn't hold.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
# Parts of a model that take no part in the logits of a text.
_OTHER_PARTS = re.compile(r"(visual|vision_\w+|audio_\w+|multi_modal_projector|mtp)\.")
_FACTOR = re.compile(r"(.+)\.lora_(?:[AB](?:\.default)?\.weight|embedding_[AB](?:\.default)?)")
_TOKEN_ROWS = re.compile(r"(.+)\.token_adapter\.trainable_tokens_(delta|original)(?:\.default)?")
# What PEFT's wrappers put between a module's name and its tensor's.
_WRAPPER = re.compile(r"\.(base_layer|token_adapter|original_module|modules_to_save|default)(?=\.)")
# From this release on, PEFT reads a stack of experts as [experts, outputs, inputs]. Before, it had
# the last two the other way round, so its factors give each expert's transpose.
_EXPERTS_UPRIGHT = [0, 19, 1]


def open_adapter(
    base: Checkpoint, folder: str | os.PathLike[str], parts: Mapping[str, Part], tied: bool
) -> Adapted:
    """`parts` are of the tensors that the model reads. `tied` makes its head its embedding."""
    path = _check_folder(folder)
    settings = _read_settings(read_small_files(path, base.sources, [CONFIG_FILE]) / CONFIG_FILE)
    adapter = Checkpoint(path, base.sources, WEIGHTS_FILE)
    if not adapter.stored:
        raise ModelError(f"{path / WEIGHTS_FILE} holds no tensors. Save it again.")
    adapter.paths.insert(0, path / CONFIG_FILE)
    reader = _Reader(base, adapter, settings, parts)
    return Adapted(base, adapter, reader.changes(tied))


class _Reader:
    def __init__(
        self, base: Checkpoint, adapter: Checkpoint, settings: Settings, parts: Mapping[str, Part]
    ) -> None:
        self._base, self._adapter, self._settings = base, adapter, settings
        self._parts = parts
        self._shapes = shapes = {name: part.shape for name, part in parts.items()}
        self._stacks = [name for name, part in parts.items() if part.of_experts and part.shape[2:]]
        """The parts that hold a matrix for each expert."""
        # For each part of the model, the adapter's tensors of each kind.
        self._found: dict[str, dict[str, str]] = defaultdict(dict)
        for name in adapter.full_names:
            target, kind = self._classify(name)
            is_whole, is_matrix = kind in ("copy", "base"), len(shapes.get(target, ())) == 2
            if is_whole and target in parts and parts[target].of_experts:
                raise ModelError(f"The adapter in {adapter.folder} replaces experts. {_MERGE}")
            if target in self._stacks or (target in shapes and (is_whole or is_matrix)):
                # An older PEFT saves a copy under two names, of which the longer is the trained.
                self._found[target][kind] = max(name, self._found[target].get(kind, ""), key=len)
            elif target in shapes or not (target in base or _OTHER_PARTS.match(target)):
                raise self._refusal(f"has '{name}', for which the model has no place")

    def changes(self, tied: bool) -> dict[str, Change]:
        names = dict.fromkeys((*self._found, *_TOKEN_TABLES))
        tokens = {name: self._tokens(self._found[name].get("delta")) for name in names}
        if tied:
            self._share_tables()
            if "copy" not in self._found[_HEAD]:
                tokens[_HEAD] = tokens[_HEAD] or tokens[_EMBEDDING]
        vocabulary, changes = self._vocabulary(tokens), dict[str, Change]()
        for name in names:
            found, (tensor, first_row, shape, _) = self._found[name], self._parts[name]
            if name in _TOKEN_TABLES:
                shape = (vocabulary, shape[1])
            if whole := found.get("copy") or found.get("base"):
                self._require(whole, shape)
            elif name in _TOKEN_TABLES:
                self._require_new_rows(name, vocabulary, tokens[name])
            factors = self._factors(name, first_row, shape)
            shape = shape if name in _TOKEN_TABLES else self._base.shape(tensor)
            earlier = changes[tensor].factors if tensor in changes else ()
            changes[tensor] = Change(shape, whole, earlier + factors, tokens[name])
        return changes

    def _classify(self, name: str) -> tuple[str, str]:
        """The model's tensor that `name` belongs to, and what it is to that tensor.

        A "copy" is trained in place of the tensor. A "base" is the tensor as the trainer had it.
        """
        if factor := _FACTOR.fullmatch(name):
            return self._adapted_by(factor[1]), "A" if "_A" in name[len(factor[1]) :] else "B"
        if rows := _TOKEN_ROWS.fullmatch(name):
            return f"{rows[1]}.weight", rows[2]
        target, saved = _WRAPPER.sub("", name), self._settings.items("modules_to_save", str)
        is_listed = any(f"{each.rpartition('.')[2]}." in target for each in saved)
        is_copy = ".modules_to_save." in name or (is_listed and target == name)
        return target, "copy" if is_copy else "base"

    def _adapted_by(self, module: str) -> str:
        """The part that a module's factors belong to.

        A module of experts has two stacks. PEFT names neither, so the factors' sizes must tell.
        """
        plain, factors = _unnested(module), [f"{module}.lora_{x}.weight" for x in "AB"]
        stacks = [name for name in self._stacks if name.rpartition(".")[0] == plain]
        if stacks and all(name in self._adapter for name in factors):
            a, b = map(self._adapter.shape, factors)
            return max(stacks, key=lambda name: {*self._shapes[name][1:]} == {*a[1:], *b[:1]})
        return f"{plain}.weight"

    def _share_tables(self) -> None:
        """Tied tables have one base tensor. They share a copy only if PEFT was asked to."""
        kinds = ("base", "copy") if self._settings.flag("ensure_weight_tying") else ("base",)
        for first, second in (_TOKEN_TABLES, _TOKEN_TABLES[::-1]):
            for kind in self._found[first].keys() & kinds:
                self._found[second].setdefault(kind, self._found[first][kind])

    def _vocabulary(self, tokens: Mapping[str, Tokens | None]) -> int:
        """A trainer may have resized it, which shows only in what the adapter holds."""
        for name, factor, axis in ((_EMBEDDING, "A", 1), (_HEAD, "B", 0)):
            for kind in ("copy", "base", factor):
                if kind in self._found[name]:
                    shape = self._adapter.shape(self._found[name][kind])
                    if len(shape) == 2 and all(shape):
                        return shape[axis if kind == factor else 0]
        ends = (1 + max(each.ids) for name in _TOKEN_TABLES if (each := tokens[name]))
        return max([self._shapes[_EMBEDDING][0], *ends])

    def _require_new_rows(self, name: str, vocabulary: int, tokens: Tokens | None) -> None:
        stored, given = self._base.shape(name)[0], set(tokens.ids if tokens else ())
        if not all(row in given for row in range(stored, vocabulary)):
            raise ModelError(
                f"The adapter in {self._adapter.folder} grows the vocabulary from {stored} to "
                f"{vocabulary} tokens, but lacks the new rows of '{name}'. Save the trained model "
                "with save_pretrained(..., save_embedding_layers=True)."
            )

    def _tokens(self, name: str | None) -> Tokens | None:
        if name is None:
            return None
        settings, key = self._settings, "trainable_token_indices"
        if isinstance(settings.values.get(key), dict):
            settings, module = settings.section(key), self._module(name, ".token_adapter.")
            key = next((each for each in settings.values if module.endswith(each)), module)
        ids = settings.items(key, int)
        if not ids or min(ids) < 0:
            raise settings.refusal(f"'{key}' must list the token ids of '{name}'. Save it again.")
        self._require(name, (len(ids), self._shapes[self._classify(name)[0]][1]))
        return Tokens(name, ids)

    def _factors(self, part: str, first_row: int, shape: Shape) -> tuple[Factors, ...]:
        found = self._found[part]
        if not (name := found.get("A") or found.get("B")):
            return ()
        if not found.keys() >= {"A", "B"}:
            raise ModelError(
                f"The adapter in {self._adapter.folder} lacks the other factor of '{name}'. "
                "Save it again."
            )
        experts, rows, columns = (1, *shape)[-3:]
        is_transposed = ".lora_embedding_" in name
        if part in self._stacks:
            is_transposed = self._has_transposed_experts(found["A"], rows, columns)
        outputs, inputs = (columns, rows) if is_transposed else (rows, columns)
        rank, scale = self._rank_and_scale(self._module(name, ".lora_"), part.rpartition(".")[2])
        self._require(found["A"], (experts * rank, inputs))
        self._require(found["B"], (outputs, experts * rank))
        return (Factors(found["A"], found["B"], scale, is_transposed, first_row, experts),)

    def _has_transposed_experts(self, a: str, rows: int, columns: int) -> bool:
        """If an expert's matrix is square, only the release of PEFT tells."""
        if rows != columns:
            return self._adapter.shape(a)[1:] == (rows,)
        release = re.findall(r"\d{1,9}", self._settings.word("peft_version", ""))
        return [*map(int, release[:3])] < _EXPERTS_UPRIGHT

    def _module(self, name: str, suffix: str) -> str:
        """The path of the tensor's module, as the adapter's settings spell it."""
        full_name = self._adapter.full_names[name]
        return _unnested(full_name.removeprefix("base_model.model.").rpartition(suffix)[0])

    def _rank_and_scale(self, module: str, parameter: str) -> tuple[int, float]:
        settings, path = self._settings, f".{module}.{parameter}"
        if any(path.endswith(f".{each}") for each in settings.items("target_parameters", str)):
            module = path[1:]  # PEFT matches its patterns with the path that was targeted
        ranks, alphas = settings.section("rank_pattern"), settings.section("alpha_pattern")
        key = _matching_key(ranks, module)
        rank = ranks.count(key) if key else settings.count("r", 8)
        key = _matching_key(alphas, module)
        alpha = alphas.number(key) if key else settings.number("lora_alpha", 8)
        return rank, alpha / (math.sqrt(rank) if settings.flag("use_rslora") else rank)

    def _require(self, name: str, shape: Shape) -> None:
        if self._adapter.shape(name) != shape:
            raise self._refusal(
                f"has '{name}' of shape {list(self._adapter.shape(name))}, but the model and "
                f"{CONFIG_FILE} call for {list(shape)}"
            )
        self._adapter.require([(name, shape)])

    def _refusal(self, fault: str) -> ModelError:
        named = self._settings.values.get("base_model_name_or_path")
        cure = f"Use the model that it was trained on{f', {named}' if named else ''}."
        if named and os.path.realpath(str(named)) == os.path.realpath(self._base.folder):
            cure = f"So the model has changed since, or the trainer changed it. {_MERGE}"
        return ModelError(f"The adapter in {self._adapter.folder} {fault}. {cure}")


def _unnested(module: str) -> str:
    """PEFT wraps a module once for each of its parameters that it adapts."""
    return module.replace(".base_layer", "")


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


def _read_settings(path: Place) -> Settings:
    settings = Settings.read(path)
    values = settings.values
    if (kind := values.get("peft_type")) != "LORA":
        cure = _OFFLOAD if _UNMERGEABLE_TYPES.fullmatch(str(kind)) else _MERGE
        raise ModelError(f"{path}: peft_type is {kind}, not LORA. {cure}")
    if (task := values.get("task_type")) in ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS"):
        raise ModelError(
            f"{path}: task_type is {task}, so the adapter gives scores and no text. "
            "Load it in PEFT, and run it with pumice.torch.offload."
        )
    refused = {key: cure for key, cure in _VARIANTS.items() if values.get(key)}
    if values.get("init_lora_weights", True) not in _PLAIN_STARTS:
        refused[f"init_lora_weights={values['init_lora_weights']}"] = _MERGE
    for variant, cure in refused.items():
        raise ModelError(f"{path}: pumice can't apply an adapter with {variant}. {cure}")
    return settings


def _matching_key(patterns: Settings, module: str) -> str | None:
    """PEFT's patterns are regular expressions for the end of a module's path."""
    try:
        return next((k for k in patterns.values if re.fullmatch(rf"(.*\.)?({k})", module)), None)
    except re.error as error:
        raise ModelError(f"{patterns.source} has a bad pattern ({error}). Correct it.") from None

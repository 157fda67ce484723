"""The model that a run starts from: what identifies it, and loading it into memory.

transformers would map the weight files, and train float32 ones in place. A copy over such a file
would then change the run, or end it with SIGBUS. So pumice reads the tensors and hands them over.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch

from pumice.errors import ModelError
from pumice.llm.rules import generation_settings
from pumice.llm.text.tokenizer import Tokenizer
from pumice.store.checkpoint import Checkpoint, refusal_of_other_formats, weight_files
from pumice.store.settings import Settings
from pumice.store.small import is_present, read_small_files
from pumice.store.sources import Sources
from pumice.torch.finetune.examples import end_ids

_GENERATION = "generation_config.json"
_TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


class Base:
    def __init__(self, folder: Path) -> None:
        self.folder, self._sources = folder, Sources()
        self.files = read_small_files(folder, self._sources)
        if not is_present(self.files / "config.json"):
            raise refusal_of_other_formats(str(folder), [path.name for path in folder.iterdir()])
        self._checkpoint: Checkpoint | None = None
        self.weights = sorted(folder.glob("pytorch_model*.bin"))
        names = weight_files(self.files / "config.json")
        if not self.weights or any(is_present(folder / name) for name in names):
            self._checkpoint = Checkpoint(folder, self._sources)
            self.weights = self._checkpoint.paths

    def digest(self) -> str:
        """Changes with the weights, the config, the tokenizer and the template."""
        digests = self._sources.digests(self.weights)
        for name, content in self.files.contents.items():
            if name != _GENERATION:
                digests[name] = hashlib.sha256(content).hexdigest()
        return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()

    def load(self) -> Any:
        """The model in float32. Raises `ModelError` if a file has changed since it was opened."""
        # The loaders of the many formats share no base for their errors.
        try:
            model, found = self._load()
        except (ModelError, MemoryError):
            raise
        except Exception as error:
            self._sources.require_unchanged()
            reason = str(error).strip().partition("\n")[0]
            raise ModelError(
                f"transformers can't load {self.folder} as a causal language model: {reason} "
                "Check that it is one, and whole."
            ) from error
        self._sources.require_unchanged()
        if found["missing_keys"]:
            raise ModelError(
                f"The weights in {self.folder} lack '{min(found['missing_keys'])}'. "
                "Use the config and the weights of one and the same causal language model."
            )
        if _sees_ahead(model):
            raise ModelError(f"{self.folder} holds an encoder. Give a causal language model.")
        return model

    def text_files(self) -> dict[str, bytes]:
        """The tokenizer, template and generation settings, for a model that is trained in full."""
        files = {name: each for name, each in self.files.contents.items() if name != "config.json"}
        if _GENERATION not in files:
            import transformers

            # An older model has the settings in its config, where transformers won't keep them.
            known = transformers.GenerationConfig().to_dict()
            values = generation_settings(self.files).values
            tokenizer = Tokenizer(self.files, Settings.read(self.files / "tokenizer_config.json"))
            settings = {key: value for key, value in values.items() if key in known}
            settings["eos_token_id"] = end_ids(self.files, tokenizer) or None
            files[_GENERATION] = json.dumps(settings, indent=2).encode()
        return files

    def _load(self) -> Any:
        import transformers  # which takes seconds

        config = transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        # The auto class takes no tensors, but knows the class and the part of the config that do.
        with torch.device("meta"), torch.random.fork_rng():
            empty = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
        if getattr(config, "tie_word_embeddings", False):  # a multimodal wrapper decides this
            empty.config.tie_word_embeddings = True
        model, found = type(empty).from_pretrained(
            None,
            config=empty.config,
            # transformers refuses to save many a published one, which would end the run.
            generation_config=transformers.GenerationConfig(),
            state_dict=self._tensors(),
            dtype=torch.float32,
            output_loading_info=True,
        )
        model.name_or_path = model.config.name_or_path = ""
        return model, found

    def _tensors(self) -> dict[str, torch.Tensor]:
        """Each is widened as it is read, so that the model is never in memory twice."""
        tensors = {}
        if self._checkpoint is None:
            for path in self.weights:
                tensors.update(torch.load(path, "cpu", weights_only=True))
            return tensors
        for name, (path, dtype, shape, start, end) in self._checkpoint.stored.items():
            if dtype not in _TYPES:
                raise ModelError(f"{path}: '{name}' is of type {dtype}. Use the unquantised model.")
            content = torch.from_numpy(self._sources.read(path, start, end - start))
            tensor = content.view(_TYPES[dtype]).reshape(shape)
            tensors[name] = tensor.float() if tensor.is_floating_point() else tensor
        return tensors


@torch.no_grad()
def _sees_ahead(model: Any) -> bool:
    """transformers loads BERT as a causal model too, which would learn to copy the next token."""
    first, second = model(torch.tensor([[5, 6], [5, 7]]), use_cache=False).logits[:, 0]
    return bool((first - second).abs().max() > 1e-4 * first.abs().max())

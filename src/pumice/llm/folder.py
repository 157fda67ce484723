"""All that a folder, a GGUF file or a pack says, read and checked without touching a weight."""

import os
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pumice.errors import ModelError
from pumice.host.background import submit
from pumice.llm.embedding.recipe import Recipe, pools, read_recipe
from pumice.llm.imported import own_formats, own_quant
from pumice.llm.packs.matrices import DEFAULT_QUANT, expected_formats
from pumice.llm.packs.pack import Pack
from pumice.llm.rules import Rules, generation_settings
from pumice.llm.sampling import Sampling
from pumice.llm.text.template import ChatTemplate, read_template
from pumice.llm.text.tokenizer import Tokenizer
from pumice.models import Config, gguf_dialect, read_config
from pumice.nn.decoder import EMBEDDING, HEAD, DecoderConfig
from pumice.nn.encoder import EncoderConfig
from pumice.quantize.choice import NARROW
from pumice.store.adapter import CONFIG_FILE, open_adapter
from pumice.store.checkpoint import Checkpoint, refusal_of_other_formats
from pumice.store.gguf.checkpoint import GgufCheckpoint, holding
from pumice.store.gguf.finding import find_gguf
from pumice.store.gguf.header import read_header
from pumice.store.gguf.ollama import as_llama_cpp_s
from pumice.store.gguf.settings import small_files
from pumice.store.hub import (
    find_adapter,
    find_config_folder,
    find_file,
    find_folder,
    find_pack,
    is_lone_adapter,
    plain_name,
)
from pumice.store.overlay import overlaid, with_vocabulary
from pumice.store.quantized.checkpoint import open_checkpoint
from pumice.store.settings import Settings
from pumice.store.small import (
    MODULES_FILE,
    SMALL_FILES,
    Bundled,
    Place,
    is_present,
    read_small_files,
)
from pumice.store.sources import Sources, reading_found_files
from pumice.store.spellings import Respelt, parts_by_name

# What a model of each task is, and how it is used.
_TASKS = {
    "generate": ("a language model", "`pumice chat` or `pumice generate`, or model.chat"),
    "embed": ("an embedding model", "`pumice embed` or model.embed"),
    "rerank": ("a reranker", "`pumice rerank` or model.rerank"),
}


@dataclass(frozen=True)
class Folder:
    name: str
    """Its name on the Hub, or its absolute path."""
    adapter: str | None
    path: Path
    files: Bundled
    config: Config
    checkpoint: Checkpoint | Pack
    coming_tokenizer: Future[Tokenizer]
    template: ChatTemplate | None
    sampling: Sampling
    rules: Rules
    end_ids: frozenset[int]
    recipe: Recipe | None = None
    """An embedder or a reranker has one."""

    @property
    def task(self) -> str:
        return _task_of(self.config)

    def require_task(self, task: str) -> None:
        if task != self.task:
            raise _wrong_task(self.name, self.task, task)

    @property
    def decoder(self) -> DecoderConfig:
        """The config, for what only a language model can do."""
        return _decoder(self.name, self.config)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.coming_tokenizer.result()

    def quant(self, asked: str | None) -> str:
        """The precision that it runs in."""
        if self.recipe and asked == NARROW:
            raise ModelError(f"{self.name} is {_TASKS[self.task][0]}, which runs as f16 or w8a8.")
        if self.recipe:  # its vectors get compared with those that other programs have stored
            return asked or "f16"
        if isinstance(self.checkpoint, Pack):
            return self.checkpoint.check_quant(asked)
        return asked or own_quant(own_formats(self.checkpoint, self.config.tensors))

    def kept_formats(self, quant: str) -> dict[str, str]:
        """Of the matrices that keep the codes which another tool gave them."""
        if isinstance(self.checkpoint, Pack) or self.recipe:
            return {}
        formats = own_formats(self.checkpoint, self.config.tensors)
        return formats if quant == own_quant(formats) else {}

    def formats(self, quant: str, share_8bit: float | None = None) -> dict[str, str]:
        """Of each matrix. A calibration may keep others of the same bytes at 8 bits."""
        if isinstance(self.checkpoint, Pack) and self.checkpoint.quant == quant:
            return self.checkpoint.formats
        if kept := self.kept_formats(quant):
            return expected_formats(self.config.tensors, DEFAULT_QUANT) | kept
        return expected_formats(self.config.tensors, quant, share_8bit)


def open_folder(
    name_or_folder: str | os.PathLike[str],
    adapter: str | os.PathLike[str] | None = None,
    *,
    wait: bool = True,
) -> Folder:
    """Without `wait`, the tokenizer may still be loading, and raises its errors when it is used."""
    checkpoint: Checkpoint | Pack
    recipe, name_or_folder = None, plain_name(name_or_folder)
    if adapter is not None:
        adapter = plain_name(adapter)
    elif is_lone_adapter(name_or_folder):
        return _on_its_base(name_or_folder, wait)
    if path := find_pack(name_or_folder):
        if adapter is not None:
            raise ModelError(
                f"{path} is a pack, whose weights are rounded already, so no adapter can be merged "
                "into it. Give the adapter to `pumice pack`, with the model's folder."
            )
        checkpoint, config = _read_pack(path)
        files = checkpoint.files
    else:
        gguf = find_gguf(name_or_folder)
        path = gguf or find_folder(name_or_folder, check=read_config)
        with reading_found_files():
            model = _read_gguf(path) if gguf else _read_folder(path)
            if _task_of(model.config) != "generate":
                recipe = _recipe(name_or_folder, path, model, adapter)
            elif adapter is not None:
                model = _adapted(model, adapter)
        files, config, checkpoint = model
    tokenizer_settings = Settings.read(files / "tokenizer_config.json")
    reader = ThreadPoolExecutor(1)
    tokenizer = submit(reader, Tokenizer, files, tokenizer_settings)
    reader.shutdown(wait=False)
    if wait:
        tokenizer.result()
    generation = generation_settings(files)
    end_ids = generation.items("eos_token_id", int)
    if not end_ids:
        end_ids = [*config.end_ids, tokenizer.result().named_id("eos_token")]
    return Folder(
        name=_full_name(name_or_folder),
        adapter=None if adapter is None else _full_name(adapter),
        path=path,
        files=files,
        config=config,
        checkpoint=checkpoint,
        coming_tokenizer=tokenizer,
        template=read_template(files, tokenizer_settings),
        sampling=Sampling.read(generation),
        rules=Rules.read(generation),
        end_ids=frozenset(id for id in end_ids if id is not None),
        recipe=recipe,
    )


def read_outline(
    name: str, quant: str | None, share_8bit: float | None = None
) -> tuple[DecoderConfig, str, dict[str, str]]:
    """A model's config, precision and matrices' formats, for which its weights needn't be here."""
    if path := find_pack(name := plain_name(name)):
        pack, config = _read_pack(path)
        pack.refuse_calibration(share_8bit is not None)
        return _decoder(name, config), pack.check_quant(quant), pack.formats
    path = find_gguf(name)
    config = _read_gguf(path, text=False).config if path else _config(find_config_folder(name))
    quant = quant or DEFAULT_QUANT
    return _decoder(name, config), quant, expected_formats(config.tensors, quant, share_8bit)


def summary_of(path: Path) -> tuple[str, str | None, Config | None]:
    """A download's task or "adapter", its weights' type and its config, read quickly."""
    if is_lone_adapter(path):
        return "adapter", None, None
    _, config, checkpoint = _read_folder(path) if path.is_dir() else _read_gguf(path, text=False)
    stored_as = checkpoint.stored_as or checkpoint.dtype(next(iter(config.tensors.matrices))).name
    return _task_of(config), stored_as, config


def _task_of(config: Config) -> str:
    if isinstance(config, EncoderConfig):
        return "rerank" if config.labels else "embed"
    return "generate" if config.has_head else "embed"


def _on_its_base(adapter: str | os.PathLike[str], wait: bool) -> Folder:
    settings = Settings.read(Path(os.path.expanduser(find_adapter(adapter))) / CONFIG_FILE)
    cure = "Name the base model, and give this as its adapter (--adapter)."
    if not (base := settings.word("base_model_name_or_path", "")):
        raise ModelError(f"{adapter} is a PEFT adapter that names no base model. {cure}")
    try:
        return open_folder(base, adapter, wait=wait)
    except ModelError as error:
        raise ModelError(f"{adapter} is an adapter for {base:.200}. {error} {cure}") from error


def _decoder(name: str, config: Config) -> DecoderConfig:
    if (task := _task_of(config)) != "generate":
        raise _wrong_task(name, task, "generate")
    assert isinstance(config, DecoderConfig)
    return config


def _wrong_task(name: str, own: str, asked: str) -> ModelError:
    kind, use = _TASKS[own]
    other = " In PyTorch, pumice.torch.offload runs it too." if own != "generate" else ""
    return ModelError(f"{name} is {kind}, not {_TASKS[asked][0]}. Use it with {use}.{other}")


class _Model(NamedTuple):
    files: Bundled
    config: Config
    checkpoint: Checkpoint


def _config(files: Place) -> Config:
    config = read_config(files)
    if isinstance(config, DecoderConfig) and pools(files):
        return replace(config, has_head=False, tied_head=False)
    settings = Settings.read(files / "config.json")
    for name in settings.items("architectures", str) if isinstance(config, DecoderConfig) else ():
        if name.endswith(("Classification", "QuestionAnswering")):
            raise settings.refusal(
                f"{name:.60} gives scores and no text. Run it with pumice.torch.offload."
            )
    return config


def _recipe(name: str | os.PathLike[str], path: Path, model: _Model, adapter: object) -> Recipe:
    if adapter is not None:
        raise ModelError(
            f"{name} is an embedder or a reranker, which takes no adapter. "
            "Merge the adapter with PEFT's merge_and_unload, and save the result."
        )
    files, config, _ = model

    def find(file: str) -> Place:
        return find_file(name, path, file) if path.is_dir() else files / file

    labels = config.labels if isinstance(config, EncoderConfig) else 0
    return read_recipe(find, files, config.hidden_size, config.context_length, labels)


def _read_pack(path: Path) -> tuple[Pack, Config]:
    config = read_config((pack := Pack(path)).files)
    pack.require(config.tensors)
    return pack, config


def _read_folder(path: Path) -> _Model:
    sources = Sources()
    files = read_small_files(path, sources, (*SMALL_FILES, MODULES_FILE))
    if not is_present(files / "config.json"):
        raise refusal_of_other_formats(str(path), [file.name for file in path.iterdir()])
    config = _config(files)
    checkpoint = open_checkpoint(path, sources, Settings.read(files / "config.json"))
    if config.tied_head:
        checkpoint.tie(EMBEDDING, HEAD)
    checkpoint.require(config.tensors.stored(checkpoint.__contains__).items())
    return _Model(files, config, Respelt(checkpoint, config.tensors.spellings))


def _read_gguf(path: Path, *, text: bool = True) -> _Model:
    sources = Sources()
    header = as_llama_cpp_s(read_header(path, sources))
    dialect = gguf_dialect(header.metadata)
    config = _config(files := small_files(header, dialect, sources, text=text))
    shapes = config.tensors.stored(holding(header))
    checkpoint = GgufCheckpoint(header, sources, shapes, partial(dialect.undo, config))
    return _Model(files, config, Respelt(checkpoint, config.tensors.spellings))


def _adapted(model: _Model, adapter: str | os.PathLike[str]) -> _Model:
    files, config, base = model
    parts = parts_by_name(config.tensors.shapes, config.tensors.spellings)
    adapted = open_adapter(base, find_adapter(adapter), parts, config.tied_head)
    files = overlaid(files, read_small_files(adapted.adapter.folder, base.sources))
    if (size := adapted.shape(EMBEDDING)[0]) != config.vocab_size:
        files, config = with_vocabulary(files, size), replace(config, vocab_size=size)
    return _Model(files, config, adapted)


def _full_name(name: str | os.PathLike[str]) -> str:
    path = os.path.expanduser(name)
    return os.path.abspath(path) if os.path.exists(path) else path

"""The architectures, by the `model_type` in a folder's config.json."""

from collections.abc import Callable
from pathlib import Path

from pumice.models import (
    bert,
    gemma,
    granite,
    llama,
    mistral,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    smollm3,
)
from pumice.nn.decoder import DecoderConfig
from pumice.nn.encoder import EncoderConfig
from pumice.store.checkpoint import refusal_of_other_formats
from pumice.store.gguf.dialect import Dialect
from pumice.store.quantized.methods import method_of
from pumice.store.settings import Settings
from pumice.store.small import Place, is_present

Config = DecoderConfig | EncoderConfig

_READERS: dict[str, Callable[[Settings], Config]] = {
    "llama": llama.read_config,
    "qwen2": qwen2.read_config,
    "qwen3": qwen3.read_config,
    "qwen3_moe": qwen3_moe.read_config,
    "qwen3_5": qwen3_5.read_config,
    "qwen3_5_text": qwen3_5.read_config,
    "qwen3_5_moe": qwen3_5_moe.read_config,
    "qwen3_5_moe_text": qwen3_5_moe.read_config,
    "mistral": mistral.read_config,
    "ministral": mistral.read_config,
    "ministral3": mistral.read_ministral3,
    "phi3": phi3.read_config,
    "gemma2": gemma.read_gemma2,
    "gemma3": gemma.read_gemma3,
    "gemma3_text": gemma.read_gemma3,
    "smollm3": smollm3.read_config,
    "granite": granite.read_config,
    "granitemoe": granite.read_mixture,
    "granitemoehybrid": granite.read_granite4,
    "bert": bert.read_config,
    "roberta": bert.read_roberta_config,
    "xlm-roberta": bert.read_roberta_config,
}
# By llama.cpp's name for each.
_DIALECTS = {
    "llama": llama.GGUF,
    "qwen2": Dialect("qwen2"),
    "qwen3": Dialect("qwen3"),
    "qwen35": qwen3_5.GGUF,
    "qwen3moe": qwen3_moe.GGUF,
    "qwen35moe": qwen3_5_moe.GGUF,
    "mistral3": mistral.GGUF,
    "phi3": phi3.GGUF,
    "gemma2": gemma.GGUF2,
    "gemma3": gemma.GGUF3,
    "smollm3": smollm3.GGUF,
    "granite": granite.GGUF,
    "granitemoe": granite.MIXTURE_GGUF,
}
_SUPPORTED = f"Supported are models of type {', '.join(_READERS)}."


def read_config(folder: Place) -> Config:
    """The config of the folder's model, or of its text part if it is multimodal."""
    path = folder / "config.json"
    if isinstance(folder, Path) and not is_present(path):
        raise refusal_of_other_formats(str(folder), [file.name for file in folder.iterdir()])
    settings = Settings.read(path)
    has_own_code = bool(settings.values.get("auto_map"))
    _check_quantization(settings)
    if "text_config" in settings:
        settings = _text_part(settings)
        _check_quantization(settings)
    model_type = settings.word("model_type")
    if model_type not in _READERS:
        code = ", and pumice never runs the code that its auto_map names" if has_own_code else ""
        raise settings.refusal(
            f"model type '{model_type}' is not supported{code}. {_SUPPORTED} "
            "In PyTorch, pumice.torch.offload runs any model's products on the NPU."
        )
    return _READERS[model_type](settings)


def gguf_dialect(metadata: Settings) -> Dialect:
    """How the GGUF file with this metadata stores its architecture."""
    if (kind := metadata.word("general.type", "model")) != "model":
        raise metadata.refusal(
            f"it is of the type '{kind:.60}', not a model. Give the model's file."
        )
    if (name := metadata.word("general.architecture")) not in _DIALECTS:
        supported = ", ".join(_DIALECTS)
        raise metadata.refusal(f"the architecture '{name:.60}' is not supported, only {supported}.")
    return _DIALECTS[name]


def _text_part(whole: Settings) -> Settings:
    shared = ("model_type", "tie_word_embeddings", "eos_token_id")
    inherited = {key: whole.values[key] for key in shared if key in whole}
    text = whole.section("text_config").with_defaults(**inherited)
    if whole.flag("tie_word_embeddings"):  # the head is the wrapper's, whatever its text part says
        text.values["tie_word_embeddings"] = True
    return text


def _check_quantization(settings: Settings) -> None:
    if "quantization_config" in settings:
        method_of(settings.section("quantization_config"))

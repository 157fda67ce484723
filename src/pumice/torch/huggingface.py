"""What is particular to transformers: its attention interface, GPT-2's layers and `generate`."""

from typing import Any

from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, GenerationMixin
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.pytorch_utils import Conv1D

from pumice.torch.attention import AttentionPatch, Redirection
from pumice.torch.engine import reading_weights_once
from pumice.torch.linear import Conv1DPatch
from pumice.torch.patch import Patch, forward_mentions, patch_of

_NAME = "pumice"


def _attention(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """transformers' own "sdpa", which knows every model's masks, around pumice's products."""
    patch = patch_of(module)
    if patch is None:  # a model that only shares its config with an offloaded one
        return sdpa_attention_forward(module, *args, **kwargs)
    with Redirection(patch):
        return sdpa_attention_forward(module, *args, **kwargs)


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, sdpa_mask)


class InterfacePatch(AttentionPatch):
    """For a module that looks its attention function up by the name in its config."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def install(self) -> None:
        super().install()
        self._switch("sdpa", _NAME)

    def remove(self) -> None:
        super().remove()
        self._switch(_NAME, "sdpa")

    def placement(self) -> tuple[bool, str]:
        chosen = self._config._attn_implementation
        if chosen != _NAME:
            return False, f"attn_implementation is {chosen!r}, and only 'sdpa' is offloaded"
        return super().placement()

    @property
    def _config(self) -> Any:
        return self.module.config

    def _switch(self, old: str, new: str) -> None:
        if self._config._attn_implementation == old:
            self._config._attn_implementation = {"": new}  # this form leaves sub-configs alone


class GeneratePatch(Patch):
    method = "generate"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with reading_weights_once():
            return self.__wrapped__(*args, **kwargs)


def patches_for(module: nn.Module) -> list[type[Patch]]:
    if type(module).forward is Conv1D.forward:
        return [Conv1DPatch]
    if hasattr(module, "config") and forward_mentions(module, "ALL_ATTENTION_FUNCTIONS"):
        return [InterfacePatch]
    if isinstance(module, GenerationMixin):
        return [GeneratePatch]
    return []

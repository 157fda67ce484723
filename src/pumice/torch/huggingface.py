"""What is particular to transformers: its attention interface, its loss and its own modules."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, GenerationMixin
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.masking_utils import sdpa_mask
from transformers.pytorch_utils import Conv1D

from pumice.torch.attention import AttentionPatch, Redirection
from pumice.torch.embedding import TiedEmbeddingPatch
from pumice.torch.engine import reading_weights_once
from pumice.torch.fallback import hooks
from pumice.torch.head import HeadPatch, Logits, deferring, fused_loss
from pumice.torch.kernels.modules import patches
from pumice.torch.linear import Conv1DPatch
from pumice.torch.patch import Patch, forward_mentions, patch_of

_NAME = "pumice"
_LIBRARIES = ("builtins", "numpy", "tokenizers", "torch", "transformers", "peft", "pumice")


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
        # A hook, a callback or a module of the user's might write to a weight through `.data`.
        parts = [*args, *kwargs.values()]
        for module in self.module.modules():
            parts += [module, vars(module).get("forward"), *hooks(module)]
        with reading_weights_once() if all(map(_is_library_code, parts)) else nullcontext():
            return self.__wrapped__(*args, **kwargs)


def _is_library_code(part: object) -> bool:
    """Whether it is plain data, or comes from a package that changes no weight in `generate`."""
    if isinstance(part, list | tuple) and not all(map(_is_library_code, part)):
        return False
    origin = getattr(part, "__module__", None) or type(part).__module__
    return origin.partition(".")[0] in _LIBRARIES


class KernelPatch(Patch):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self.__wrapped__ if self.is_overruled else self._forward)(*args, **kwargs)

    def placement(self) -> tuple[bool, str]:
        return (
            False,
            "its class's forward was replaced" if self.is_overruled else "pumice's C kernel",
        )

    @cached_property
    def _forward(self) -> Callable[..., Any]:
        return patches(self.module) or self.__wrapped__


class LossPatch(Patch):
    """For a causal language model. With labels, its head and its loss become one."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("labels") is None or torch.compiler.is_compiling():
            return self.__wrapped__(*args, **kwargs)
        with deferring():
            return self.__wrapped__(*args, **kwargs)

    def install(self) -> None:
        super().install()
        model: Any = self.module
        model.loss_function = _causal_loss
        if "forward" not in vars(head := model.get_output_embeddings()):
            HeadPatch(head, self.engine).install()
        for module in model.modules():
            is_tied = type(module) is nn.Embedding and module.weight is head.weight
            if is_tied and "forward" not in vars(module):
                TiedEmbeddingPatch(module, self.engine).install()

    def remove(self) -> None:
        super().remove()
        if self.module.loss_function is _causal_loss:
            del self.module._loss_function

    def placement(self) -> tuple[bool, str]:
        return False, "the loss of large logits is pumice's C kernel, fused with the head"


def _causal_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    if not isinstance(logits, Logits) or logits.is_read:
        return ForCausalLMLoss(
            logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **kwargs
        )
    if shift_labels is None:
        shift_labels = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    return fused_loss(logits, shift_labels.flatten(), ignore_index, num_items_in_batch)


def _has_causal_loss(model: Any) -> bool:
    if not forward_mentions(model, "loss_function") or "_loss_function" in vars(model):
        return False
    # Reading `loss_function` would log a warning for a model that names no loss.
    is_causal = getattr(model, "loss_type", None) is None or model.loss_function is ForCausalLMLoss
    return is_causal and type(model.get_output_embeddings()) is nn.Linear


def patches_for(module: nn.Module) -> list[type[Patch]]:
    if type(module).forward is Conv1D.forward:
        return [Conv1DPatch]
    if hasattr(module, "config") and forward_mentions(module, "ALL_ATTENTION_FUNCTIONS"):
        return [InterfacePatch]
    if isinstance(module, GenerationMixin):
        return [GeneratePatch, LossPatch] if _has_causal_loss(module) else [GeneratePatch]
    return [KernelPatch] if patches(module) else []

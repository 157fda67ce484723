"""An embedding that shares its weight with the output head.

PyTorch would give it a gradient as large as the weight, nearly all zeros, and add that to the
head's. Here the head takes its weight from the embedding's node in the graph. So the head's
gradient passes through that node, which adds the rows of its tokens in place.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from pumice.torch.fallback import has_old_backward_hook, is_plain, suits_a_kernel
from pumice.torch.patch import Patch

_offered: ContextVar[dict[Tensor, Tensor] | None] = ContextVar("offered", default=None)


@contextmanager
def sharing_weights() -> Iterator[None]:
    """For one forward pass of a model."""
    token = _offered.set({})
    try:
        yield
    finally:
        _offered.reset(token)


def through_embedding(weight: Tensor) -> Tensor:
    """The weight as the head should use it. The head must give it a gradient of its own making."""
    return (_offered.get() or {}).pop(weight, weight)


class TiedEmbeddingPatch(Patch):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module: Any = self.module
        is_recorded = torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        offered = None if is_recorded or self.is_overruled else _offered.get()
        if offered is None or kwargs or [type(x) for x in args] != [Tensor]:
            return self.__wrapped__(*args, **kwargs)
        weight = module._parameters.get("weight")  # a parametrization would run at each read
        trains = weight is not None and weight.requires_grad and torch.is_grad_enabled()
        has_options = module.max_norm is not None or module.scale_grad_by_freq or module.sparse
        if not trains or has_options or not is_plain(weight) or has_old_backward_hook(module):
            return self.__wrapped__(*args)
        rows, offered[weight] = _Embedding.apply(weight, args[0], module.padding_idx)  # type: ignore[no-untyped-call]
        return rows

    def placement(self) -> tuple[bool, str]:
        return False, "it only looks rows up"


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, padding: int | None) -> Any:
        ctx.set_materialize_grads(False)
        ctx.ids, ctx.count = ids.clone(), len(weight)
        ctx.padding = -1 if padding is None else padding % len(weight)
        # Neither is a view to autograd, which would forbid changing it in place.
        return nn.functional.embedding(ids, weight, padding).detach(), weight.detach()

    @staticmethod
    def backward(ctx: Any, d_rows: Tensor | None, d_head: Tensor | None) -> Any:
        if d_rows is None:
            return d_head, None, None
        if d_head is not None and d_head.dtype == torch.float32 and suits_a_kernel(d_rows, d_head):
            counted = ctx.ids != ctx.padding
            return d_head.index_add_(0, ctx.ids[counted], d_rows[counted]), None, None
        own = torch.ops.aten.embedding_backward(
            d_rows, ctx.ids, ctx.count, ctx.padding, False, False
        )
        return own if d_head is None else own + d_head, None, None

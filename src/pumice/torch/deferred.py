"""A tensor whose values are computed when something first reads them."""

import copy
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_map_only


class Deferred(Tensor):
    """It has a shape, a type and a place in the graph from the start, as any tensor does."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _compute: Callable[[], Tensor]

    def __new__(
        cls, shape: tuple[int, ...], dtype: torch.dtype, compute: Callable[[], Tensor]
    ) -> Any:
        tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))
        tensor._compute = compute
        return tensor

    @property
    def is_read(self) -> bool:
        return "contents" in vars(self)

    @cached_property
    def contents(self) -> Tensor:
        with torch.inference_mode(self.is_inference()), torch.no_grad():
            return self._compute().to(self.dtype).view(self.shape)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        plain, kwargs = tree_map_only(Deferred, lambda x: x.contents, (args, kwargs or {}))
        result = func(*plain, **kwargs)
        if torch.Tag.inplace_view in func.tags and isinstance(args[0], Deferred):
            with no_dispatch():  # such as `squeeze_`, which must reshape this tensor too
                args[0].as_strided_(result.shape, result.stride(), result.storage_offset())
        return result

    # These reach for the memory without an operator.

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "data":
            self.contents = value.detach()

    def numpy(self, *, force: bool = False) -> Any:
        return self._plain().numpy(force=force)

    def tolist(self) -> Any:
        return self.contents.tolist()

    def data_ptr(self) -> int:
        return self.contents.data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.contents.untyped_storage()

    def __dlpack__(self, **options: Any) -> Any:
        return self._plain().__dlpack__(**options)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._plain())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: Any) -> Tensor:
        return copy.deepcopy(self._plain(), memo)

    def _plain(self) -> Tensor:
        return self.contents.detach().requires_grad_(self.requires_grad)

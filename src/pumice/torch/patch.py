"""A stand-in for one module's `forward`, set on the instance.

The module keeps its class, parameters and hooks, so whatever inspects or saves it sees no change.
"""

import inspect
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from pumice.torch.engine import Engine

# Hugging Face's `kernels` package, if it is installed, wraps some of transformers' methods.
_AUTHORS = ("torch.", "transformers.", "kernels.")

_live: weakref.WeakValueDictionary[int, "Patch"] = weakref.WeakValueDictionary()


class Patch:
    """Counts are of forward passes, without padding."""

    method = "forward"

    def __init__(self, module: nn.Module, engine: Engine) -> None:
        self.module = module
        self.engine = engine
        self.npu_macs = 0
        self.cpu_macs = 0
        self.handle = id(self)
        """Operators take only tensors and plain values, so they find their patch by this."""
        _live[self.handle] = self
        own = getattr(type(module), self.method)
        origin = getattr(own, "__globals__", {}).get("__name__", "")
        self._original = own if origin.startswith(_AUTHORS) else None

    @property
    def is_overruled(self) -> bool:
        """Whether someone has put their own method on the class, as attribution tools do."""
        return getattr(type(self.module), self.method) is not self._original

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The module's own method. transformers reads its signature through this name."""
        return MethodType(getattr(type(self.module), self.method), self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy packs its own weights. Its module may still be empty when it is made."""
        return type(self), (self.module, self.engine)

    def install(self) -> None:
        vars(self.module)[self.method] = self

    def remove(self) -> None:
        del vars(self.module)[self.method]

    def placement(self) -> tuple[bool, str]:
        """Whether the module's products go to the device, and how or why not."""
        raise NotImplementedError


def find_patch(handle: int) -> Any:
    if handle not in _live:
        raise RuntimeError("this graph's model is gone, or was restored or offloaded again")
    return _live[handle]


def patch_of(module: nn.Module | None) -> Patch | None:
    found = vars(module).get("forward") if module is not None else None
    return found if isinstance(found, Patch) else None


def forward_mentions(module: nn.Module, name: str) -> bool:
    """Whether the code of the module's `forward` uses a global or an attribute of this name."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and name in code.co_names

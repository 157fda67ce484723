"""The processes that torchrun started, which may be only this one."""

import gc
import os
from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeVar

from torch import distributed

from pumice.errors import PumiceError

T = TypeVar("T")


class Team:
    def __init__(self) -> None:
        self.size = int(os.environ.get("WORLD_SIZE", 1))
        self.rank = int(os.environ.get("RANK", 0))
        self.writes = int(os.environ.get("LOCAL_RANK", 0)) == 0
        """Boards share no disk, so one process on each keeps an output folder."""

    def __enter__(self) -> "Team":
        if self.size > 1:
            # Imported later, these would hold the group for ever in their default arguments.
            for name in ("nn.functional", "optim"):
                import_module(f"torch.distributed.{name}")
            distributed.init_process_group("gloo")
        return self

    def __exit__(self, *_: object) -> None:
        if self.size > 1:
            # A model that still holds the group keeps gloo's threads alive, and one that wants
            # the GIL while Python exits aborts the process.
            gc.collect()
            distributed.destroy_process_group()

    def gather(self, value: T) -> list[T]:
        """Every process's value, once all have one."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def together(self, action: Callable[[], T]) -> T:
        """If the action is refused in one process, all of them stop with its message."""
        try:
            result = action()
        except (PumiceError, ValueError, OSError) as error:
            self.gather(str(error))
            raise
        for rank, failure in enumerate(self.gather(None)):
            if failure is not None:
                raise PumiceError(f"Rank {rank} stopped: {failure}")
        return result

    def on_each_board(self, action: Callable[[], object]) -> None:
        self.together(action if self.writes else lambda: None)

"""Work that is done beside the caller's, where a thread can be had."""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

T = TypeVar("T")


def submit(pool: Executor, function: Callable[..., T], *arguments: Any) -> Future[T]:
    """Pools take no work once the main thread has ended, so then it is done here and now."""
    try:
        return pool.submit(function, *arguments)
    except RuntimeError:
        done: Future[T] = Future()
        done.set_result(function(*arguments))
        return done

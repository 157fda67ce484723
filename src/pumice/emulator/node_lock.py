"""The advisory lock of an emulated node, which behaves as csrc/runtime/lock.c does."""

import threading

from pumice.driver.port import LockStep

_SHARE, _OWN, _RELEASE, _BE_NEXT, _ = LockStep


class NodeLock:
    """It has a mutex of its own, as the kernel's is held while a task runs."""

    def __init__(self) -> None:
        self.holders: dict[object, LockStep] = {}
        self.next: object = None
        self._mutex = threading.RLock()  # a finalizer may close a file at any moment

    def take(self, file: object, step: LockStep) -> bool:
        with self._mutex:
            holders = self.holders
            if step is _RELEASE:
                holders.pop(file, None)
            elif self.next is not None and self.next is not file:
                return step not in (_SHARE, _OWN, _BE_NEXT)
            elif step is _SHARE or step is _OWN:
                holders.pop(file, None)
                if holders and (step is _OWN or _OWN in holders.values()):
                    return False
                holders[file] = step
            else:
                self.next = file if step is _BE_NEXT else None
            return True

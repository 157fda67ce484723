"""Tasks as the 64-bit command words that the PC fetches."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pumice.host.types import Array
from pumice.isa.registers import PC, REGISTERS
from pumice.isa.task import Task

TAIL_WORDS = 4
MARKER = 0x0041
"""The target of the command that must precede the enable."""
ENABLE = 0x0081
"""The target of the command that starts the blocks named in its value."""

_ALIGNMENT_WORDS = 8  # the PC needs 16 bytes; 64 is what chains of mixed tasks are known to use


def command(target: int, offset: int, value: int) -> int:
    return target << 48 | value << 16 | offset


_WRITES = {offset: command(reg.block.target, offset, 0) for offset, reg in REGISTERS.items()}


def amount(words: int) -> int:
    """PC.REGISTER_AMOUNTS for a task of so many words, tail included. The PC fetches in pairs."""
    return (words + 1) // 2 - 1


def length(task: Task) -> int:
    """The words of a task, tail included."""
    return len(task.order) + len(task.table_writes) + TAIL_WORDS


def body(task: Task) -> list[int]:
    words = [_WRITES[offset] | task.values[offset] << 16 for offset in task.order]
    return words + [_WRITES[offset] | value << 16 for offset, value in task.table_writes]


def tail(task: Task, next_address: int = 0, next_words: int = 0) -> list[int]:
    """The words that start a task and, given the next one's address and length, link to it."""
    return [
        command(PC.target, PC.BASE_ADDRESS.offset, next_address) if next_words else 0,
        command(PC.target, PC.REGISTER_AMOUNTS.offset, amount(next_words) if next_words else 0),
        command(MARKER, 0, 0),
        command(ENABLE, PC.OPERATION_ENABLE.offset, task.enable),
    ]


class Encoded(NamedTuple):
    """A run of tasks in memory."""

    words: Array
    addresses: list[int]


def _padded(task: Task) -> int:
    return length(task) + -length(task) % _ALIGNMENT_WORDS


def encoded_size(tasks: Sequence[Task]) -> int:
    """The bytes that `encode` produces."""
    return 8 * sum(map(_padded, tasks))


def encode(tasks: Sequence[Task], iova: int, *, linked: bool) -> Encoded:
    """Lays tasks out from `iova`. Linked, each names the next, so that one start runs them all."""
    words: list[int] = []
    addresses = []
    for index, task in enumerate(tasks):
        addresses.append(iova + 8 * len(words))
        words += body(task)
        if linked and index + 1 < len(tasks):
            words += tail(task, addresses[-1] + 8 * _padded(task), length(tasks[index + 1]))
        else:
            words += tail(task)
        words += [0] * (_padded(task) - length(task))
    return Encoded(np.array(words, "<u8"), addresses)

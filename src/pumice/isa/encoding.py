"""Tasks as the 64-bit command words that the PC fetches, and back."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pumice.host.types import ATOM, Array
from pumice.isa.layout import Range
from pumice.isa.registers import DPU, PC, REGISTERS
from pumice.isa.rules import fetch
from pumice.isa.rules.table import BrokenProgram
from pumice.isa.task import Enable, Task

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


class Decoded(NamedTuple):
    """A task, and what its tail tells the PC."""

    task: Task
    next_address: int | None  # None if the task leaves the PC's address alone
    next_amount: int
    marked: bool  # whether the marker precedes the enable
    words: int  # up to and including the enable


_VALUE_BITS = 0xFFFFFFFF << 16
_TABLE_CONFIG, _TABLE_DATA = DPU.LUT_ACCESS_CFG.offset, DPU.LUT_ACCESS_DATA.offset
_PLAIN_WRITES = {
    word: offset
    for offset, word in _WRITES.items()
    if REGISTERS[offset].block is not PC and offset not in (_TABLE_CONFIG, _TABLE_DATA)
}
_START = command(ENABLE, PC.OPERATION_ENABLE.offset, 0)
_IDLE_TARGETS = (0x0000, 0x0001)  # no block's bit is set


def _starts_again(words: Sequence[int], position: int) -> bool:
    """allbilly/rk3588's programs run with a stale copy of the enable in the word that pads it."""
    is_pad = position + 2 == len(words) and words[position] == words[-1]
    return not is_pad and any(rest >> 48 == ENABLE for rest in words[position + 1 :])


def decode(words: Sequence[int], index: int = 0) -> Decoded:
    """Reads one fetch, which may run on into the next task. `index` names the task in an error."""
    order: list[int] = []
    values: dict[int, int] = {}
    table_writes: list[tuple[int, int]] = []
    next_address, next_amount = None, 0
    marked = loading = False
    for position, word in enumerate(words):
        head, value = word & ~_VALUE_BITS, word >> 16 & 0xFFFFFFFF
        if offset := _PLAIN_WRITES.get(head):
            order.append(offset)
            values[offset] = value
        elif head in (_WRITES[_TABLE_DATA], _WRITES[_TABLE_CONFIG]):
            offset = head & 0xFFFF
            if offset == _TABLE_CONFIG:
                loading = bool(DPU.LUT_ACCESS_CFG.lut_access_type.extract(value))
            if loading:
                table_writes.append((offset, value))
            else:
                order.append(offset)
                values[offset] = value
        elif head == _WRITES[PC.BASE_ADDRESS.offset]:
            next_address = value
        elif head == _WRITES[PC.REGISTER_AMOUNTS.offset]:
            next_amount = PC.REGISTER_AMOUNTS.pc_data_amount.extract(value)
        elif word >> 48 == MARKER:
            marked = True
        elif head == _START and not _starts_again(words, position):
            task = Task(Enable(value), tuple(order), values, tuple(table_writes))
            return Decoded(task, next_address, next_amount, marked, position + 1)
        elif word >> 48 not in _IDLE_TARGETS:
            raise BrokenProgram(fetch.BAD_COMMAND.finding(index, (f"word {position}", word)))
    raise BrokenProgram(fetch.MISSING_ENABLE.finding(index, ("words", len(words))))


Reader = Callable[[int, int], bytes | Array]
"""Gives the bytes at (iova, size)."""


def walk(
    read: Reader, address: int, first_amount: int, count: int, first_index: int = 0
) -> Iterator[tuple[Range, Decoded]]:
    """Fetches `count` linked tasks as one start of the PC does, each only when it is asked for."""
    fetched = Range(address, ATOM * (first_amount + 1))
    for index in range(first_index, first_index + count):
        if fetched.iova % ATOM:
            where = (PC.BASE_ADDRESS.name, fetched.iova)
            raise BrokenProgram(fetch.MISALIGNED_PROGRAM.finding(index, where))
        decoded = decode(np.frombuffer(read(*fetched), "<u8").tolist(), index)
        yield fetched, decoded
        if index + 1 == first_index + count:
            return
        if decoded.next_address is None or not (decoded.next_address or decoded.next_amount):
            asked = (PC.TASK_CON.task_number.name, count)
            raise BrokenProgram(fetch.MISSING_LINK.finding(index, asked))
        if not decoded.next_amount:
            raise BrokenProgram(fetch.ZERO_AMOUNT.finding(index, (PC.REGISTER_AMOUNTS.name, 0)))
        fetched = Range(decoded.next_address, ATOM * (decoded.next_amount + 1))


def write(offset: int, value: int) -> int:
    """The command that writes a register."""
    return _WRITES[offset] | value << 16


def value_of(word: int) -> int:
    return word >> 16 & 0xFFFFFFFF


def writes_to(words: Array, offset: int) -> list[int]:
    """The positions of the commands that write a register."""
    heads = words & ~np.uint64(_VALUE_BITS)
    positions: list[int] = np.flatnonzero(heads == np.uint64(_WRITES[offset])).tolist()
    return positions

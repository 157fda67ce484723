"""Reads the tasks of a trace out of its memory, as the kernel and the PC would find them."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pumice.host.types import Array
from pumice.isa import encoding
from pumice.isa.fields import REGISTERS, Field
from pumice.isa.geometry import ADDRESSES
from pumice.isa.groups import RegisterFile
from pumice.isa.layout import Range
from pumice.isa.registers import PC
from pumice.isa.rules import fetch
from pumice.isa.rules.table import BrokenProgram
from pumice.isa.task import Task
from pumice.isa.trace import Submit, Trace, TraceJob, merged

Edit = tuple[Field, int]
"""A value for a field, in every task that writes its register."""


def parse_edit(text: str) -> Edit:
    """Reads BLOCK.REGISTER.FIELD=VALUE."""
    name, _, number = (part.strip() for part in text.partition("="))
    name = name.upper().replace("DPU_RDMA.", "RDMA.")
    # The manual and other drivers repeat the block in a register's name.
    name = re.sub(r"^(\w+)\.(DPU_)?\1_", r"\1.", name)
    registers = [register for register in REGISTERS.values() if register.block is not PC]
    fields = {field.name: field for register in registers for field in register.fields.values()}
    if name not in fields:
        siblings = [known for known in fields if known.startswith(name.rpartition(".")[0] + ".")]
        hint = ", ".join(siblings) if 0 < len(siblings) <= 16 else "a name from `pumice disasm`"
        raise ValueError(f"no field is named {name!r}: use {hint}")
    try:
        value = int(number, 0)
    except ValueError:
        raise ValueError(f"{text!r} needs an integer value, as in {name}=1") from None
    fields[name].insert(0, value)
    return fields[name], value


def relocate(words: Array, moved: Callable[[int], int]) -> Array:
    """Rewrites, in place, every address in some commands. A link of 0 means none, and stays."""
    link = PC.BASE_ADDRESS.offset
    for offset in (link, *(address.offset for address in ADDRESSES)):
        for position in encoding.writes_to(words, offset):
            iova = encoding.value_of(int(words[position]))
            if iova or offset != link:
                words[position] = encoding.write(offset, moved(iova))
    return words


def walk_job(
    abi: str, job: TraceJob, registers: RegisterFile, read: encoding.Reader
) -> Iterator[tuple[Range, encoding.Decoded]]:
    """Fetches a job's tasks as its kernel would: with one start if it is chained, else one each."""
    starts, count = (job.tasks[:1], len(job.tasks)) if job.chained else (job.tasks, 1)
    for index, start in enumerate(starts):
        amount = encoding.amount(start.amount + encoding.TAIL_WORDS * (abi == "rknpu"))
        registers.start()
        yield from encoding.walk(read, start.regcmd, amount, count, index)


class Fetched(NamedTuple):
    """A task of a trace. `task` has the values that it inherits on a fresh device too."""

    job: int
    position: int  # in its job
    iova: int
    words: Array  # up to the enable
    task: Task


class Program:
    """A trace's memory as the host writes it, submit by submit."""

    def __init__(self, trace: Trace, edits: Sequence[Edit] = ()) -> None:
        self.regions = [Range(*region) for region in merged(trace.regions)]
        self._starts = [region.iova for region in self.regions]
        self._memory = [np.zeros(region.size, np.uint8) for region in self.regions]
        self._edits = edits
        self._cores = [RegisterFile(bypassed=True) for _ in range(3)]

    def region(self, iova: int, size: int = 1) -> int | None:
        """The index of the region that holds all of a range."""
        index = bisect_right(self._starts, iova) - 1
        return index if index >= 0 and iova + size <= self.regions[index].end else None

    def require_mapped(self, span: Range, task_index: int) -> int:
        region = self.region(*span)
        if region is None:
            where = ("address", span.iova), ("bytes", span.size)
            raise BrokenProgram(fetch.UNMAPPED_MEMORY.finding(task_index, *where))
        return region

    def _bytes(self, iova: int, size: int, task_index: int = 0) -> Array:
        region = self.require_mapped(Range(iova, size), task_index)
        start = iova - self._starts[region]
        return self._memory[region][start : start + size]

    def advance(self, submit: Submit) -> Iterator[Fetched]:
        """Makes a submit's writes and gives its tasks. Raises `BrokenProgram` where a PC stops."""
        for iova, data in submit.writes:
            if data.size:
                self._bytes(iova, data.size)[:] = data
        for number, job in enumerate(submit.jobs):
            yield from self._job(submit.abi, number, job)

    def _job(self, abi: str, number: int, job: TraceJob) -> Iterator[Fetched]:
        registers = self._cores[max(job.core, 0)]
        index = 0

        def read(iova: int, size: int) -> Array:
            return self._edited(self._bytes(iova, size, index).copy().view("<u8"))

        for fetched, decoded in walk_job(abi, job, registers, read):
            words, task = read(*fetched)[: decoded.words], registers.run(decoded.task)
            yield Fetched(number, index, fetched.iova, words, task)
            index += 1

    def _edited(self, words: Array) -> Array:
        for field, value in self._edits:
            for position in encoding.writes_to(words, field.offset):
                old = encoding.value_of(int(words[position]))
                words[position] = encoding.write(field.offset, field.insert(old, value))
        return words

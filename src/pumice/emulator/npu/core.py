"""One NPU core: the PC fetches each task, the verifier judges it, and C kernels do its work."""

from collections.abc import Callable, Iterator
from ctypes import string_at
from functools import partial
from typing import NamedTuple, Protocol

from pumice.emulator.npu.cbuf import Cbuf
from pumice.emulator.npu.pipeline import pipeline
from pumice.emulator.npu.pooling import pool
from pumice.errors import EmulatorError, HazardError
from pumice.host.call import Call
from pumice.isa import lut
from pumice.isa.encoding import Decoded, walk
from pumice.isa.geometry import View, view
from pumice.isa.groups import RegisterFile
from pumice.isa.layout import Range
from pumice.isa.registers import PC
from pumice.isa.rules import fetch, scope
from pumice.isa.rules.sequence import Past
from pumice.isa.rules.table import BrokenProgram, Effect, Finding, Severity
from pumice.isa.task import Task
from pumice.isa.verifier import Verifier

_WINDOW = 1 << 32
_STATUS = PC.INTERRUPT_STATUS
# A block raises one bit of its pair, by register group. Both kernels take either.
_DPU_DONE = _STATUS.dpu_0.mask
_PPU_DONE = _STATUS.ppu_0.mask
_CONVOLUTION_DONE = sum(
    field.mask
    for field in (_STATUS.cna_feature_0, _STATUS.cna_weight_0, _STATUS.cna_csc_0, _STATUS.core_0)
)


class Stopped(EmulatorError):
    """A core stops with `finished` tasks of this start done."""

    def __init__(self, message: str, finished: int = 0) -> None:
        super().__init__(message)
        self.finished = finished


class Fault(Stopped):
    """An access to unmapped memory. A board raises no completion interrupt after it."""


class Hang(Stopped):
    """No interrupt ever comes."""


class Refusal(Stopped, HazardError):
    """A board would go on with wrong results, or the model doesn't know what it would do."""


class Memory(Protocol):
    """A job's address window."""

    def resolve(self, iova: int, size: int, *, write: bool) -> int:
        """The host address of the device's view of a range. Raises `Fault` if it is unmapped."""


class Executed(NamedTuple):
    """A finished task, with the values that it inherited."""

    task: Task
    fetched: Range
    calls: list[Call]
    interrupts: int
    linked: bool
    replayable: bool
    """Whether rerunning `calls` is right whenever the job's bytes are the same. It never is for a
    foreign program, whose later jobs may rely on the registers and tables that this one leaves."""


class Core:
    """For a `foreign` program it keeps its state across jobs; for pumice's own it keeps none,
    except a whole lookup table under rknpu.

    If `strict`, a NaN or an infinity in a product's operand gives finite junk, as on a board.
    """

    def __init__(
        self,
        index: int,
        *,
        driver: str,
        foreign: bool,
        warn: Callable[[str], None],
        strict: bool = False,
    ) -> None:
        self.index = index
        self._driver = driver
        self._foreign = foreign
        self._strict = strict
        self._warn = warn
        self._warned: set[str] = set()
        # Calls write and read this array, so that a job that C repeats sees the latest table.
        self._entries = lut.EMPTY.entries.copy()
        self.reset()

    def reset(self) -> None:
        self._forget()
        self._entries.fill(0)
        self._has_table = False
        self._verifier = Verifier(driver=self._driver, pingpong=True)
        self._verifier.history.past = Past(ended_with_product=False)
        self._cbuf = Cbuf(always_copies=self._foreign)

    def _forget(self) -> None:
        self._registers = RegisterFile(bypassed=self._foreign)
        self._table = lut.EMPTY

    def begin_job(self, pingpong: bool) -> None:
        """Another process may run between two jobs, so the CBUF never carries over."""
        past = self._verifier.history.past
        self._verifier = Verifier(driver=self._driver, pingpong=pingpong)
        self._verifier.history.past = past
        self._cbuf = Cbuf(always_copies=self._foreign)
        if not self._foreign:
            self._forget()
            self._has_table &= self._driver == "rknpu"

    def start(self, memory: Memory, address: int, amount: int, count: int) -> Iterator[Executed]:
        """One start of the PC, given BASE_ADDRESS, REGISTER_AMOUNTS and TASK_NUMBER.

        It yields after each task, and raises a subclass of `Stopped` where it can't go on.
        """

        def read(iova: int, size: int) -> bytes:
            return string_at(_resolve(memory, Range(iova, size)), size)

        self._registers.start()
        first = self._verifier.checked
        finished = 0
        try:
            for fetched, decoded in walk(read, address, amount, count, first):
                yield self._execute(memory, fetched, decoded)
                finished += 1
        except BrokenProgram as error:
            kind = Hang if error.finding.effect is Effect.HANG else Refusal
            raise kind(f"core {self.index}, {error}", finished) from None
        except Fault as error:
            finding = fetch.UNMAPPED_MEMORY.finding(first + finished)
            raise Fault(f"core {self.index}, {finding}: {error}", finished) from None

    def _execute(self, memory: Memory, fetched: Range, decoded: Decoded) -> Executed:
        task = self._registers.run(decoded.task)
        seen = view(task)
        if task.table_writes:
            self._table = lut.after(self._table, task.table_writes)
            self._has_table = self._table.complete
        index = self._verifier.checked
        findings = self._verifier.check(task, seen)
        if not decoded.marked:
            findings.append(fetch.MISSING_MARKER.finding(index))
        if findings:
            self._judge(findings, task, seen)
        calls = self._calls(memory, task, seen)
        for call in calls:
            call.run()
        interrupts = _PPU_DONE if seen.pool else _DPU_DONE | (_CONVOLUTION_DONE if seen.conv else 0)
        linked = bool(decoded.next_address)
        return Executed(task, fetched, calls, interrupts, linked, not self._foreign)

    def _judge(self, findings: list[Finding], task: Task, seen: View) -> None:
        """Refuses on an error, and on any reliance on state that the core doesn't have."""
        lacking = set()
        if not self._has_table:
            lacking.add("lut-not-loaded")
        elif not self._foreign:  # pumice holds its lock from the load to the lookup
            findings = [finding for finding in findings if finding.rule != "lut-not-loaded"]
        if not self._foreign and scope.unwritten(seen, set(task.values)):
            lacking.add("incomplete-task")
        for finding in findings:
            if finding.severity is Severity.ERROR or finding.rule in lacking:
                raise BrokenProgram(finding)
        for finding in findings:
            if finding.rule not in self._warned:
                self._warn(f"core {self.index}, {finding}")
            if self._foreign:  # which tends to repeat one habit in every task
                self._warned.add(finding.rule)

    def _calls(self, memory: Memory, task: Task, seen: View) -> list[Call]:
        if seen.pool:
            source = _resolve(memory, seen.pool.source.span(task))
            written = seen.output.span(task)
            out = _resolve(memory, written, write=True)
            return [*self._cbuf.protect(written), pool(seen.pool, source, out)]
        if seen.conv:
            self._cbuf.fetch(task, seen.conv, partial(_resolve, memory))
        streams, fields = pipeline(seen)
        arguments = fields | {"table": self._entries}
        for name, layout in reversed(streams.items()):  # the output comes last
            span = layout.span(task)
            lowest = _resolve(memory, span, write=layout is seen.output)
            arguments[name] = lowest - layout.low + layout.start
        calls = self._cbuf.protect(seen.output.span(task))
        if task.table_writes:
            entries = self._table.entries
            calls.append(Call("copy_bytes", x=entries, out=self._entries, size=entries.nbytes))
        if not seen.conv:
            return [*calls, Call("npu_standalone", **arguments)]
        padding, operands = self._cbuf.operands(task, seen.conv)
        operands["finite"] = int(self._strict)
        kernel = "npu_depthwise" if seen.conv.depthwise else "npu_convolve"
        product = Call(kernel, precision=seen.conv.precision, **operands, **arguments)
        return [*calls, *padding, product]


def _resolve(memory: Memory, span: Range, *, write: bool = False) -> int:
    if span.iova < 0 or span.end > _WINDOW:
        raise Fault(f"{span.size} bytes at {span.iova:#x} leave the 32-bit window")
    return memory.resolve(span.iova, span.size, write=write)

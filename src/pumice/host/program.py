"""Programs: lists of steps in the form that the C executor replays."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from pumice.errors import PumiceError
from pumice.host.call import NOTHING, Call, Counts
from pumice.host.types import Array

_CALL, _POST, _WAIT, _EACH = range(4)


def _address(table: "array[int]") -> int:
    return table.buffer_info()[0]


class Post(NamedTuple):
    """Hands a job to a core's worker and goes on. The last two fields are predictions, if any."""

    core: int
    job: "Program"
    counts: Counts = NOTHING
    microseconds: float = 0
    bus_bytes: int = 0


class Wait(NamedTuple):
    """Waits until a core has finished its jobs, but for the last `later` that were posted."""

    core: int
    later: int = 0


class Bodies:
    """Programs with numbers from 0. More may be added between runs."""

    def __init__(self, *programs: "Program") -> None:
        self._table, self.header = array("q"), array("q", (0, 0))
        self.programs: list[Program] = []
        self.extend(programs)

    def extend(self, programs: Sequence["Program"]) -> None:
        table = self._table + array("q", (program.address for program in programs))
        head, every = array("q", (_address(table), len(table))), [*self.programs, *programs]
        # In one statement, so that Ctrl-C can't leave the header pointing at a freed table.
        self.header[:], self._table, self.programs = head, table, every


class Each:
    """Runs the bodies whose numbers are listed in memory when a run reaches this step.

    `cells` is a `pm_list` of `csrc/pumice.h`: the address of the numbers, their count, and the
    executor's place among them. Several steps can choose among the same `shared` bodies.
    """

    is_rare = False
    """Whether most runs list nothing."""

    def __init__(self, cells: Array, *bodies: "Program", shared: Bodies | None = None) -> None:
        self.cells, self.bodies = cells, shared or Bodies(*bodies)
        self._header = array("q", (_address(self.bodies.header), cells.ctypes.data))

    @property
    def address(self) -> int:
        return _address(self._header)

    def error(self, result: int) -> Exception:
        """What a run raises if it lists a number that has no body."""
        return PumiceError("a program lists steps that were never built")


class MissingStepsError(Exception):
    """A run has stopped because it needs steps that were not built yet."""

    def __init__(self, build: Callable[[], None]) -> None:
        self.build = build


def complete(run: Callable[[], None]) -> None:
    """Calls `run`, which starts a program from its first step, until it lacks no steps."""
    while True:
        try:
            return run()
        except MissingStepsError as missing:
            missing.build()


Step = Call | Post | Wait | Each


class Program:
    """Steps laid out for the executor. It keeps them alive, and anything given as `keep`."""

    def __init__(self, steps: Sequence[Step], keep: object = None) -> None:
        self.steps = tuple(steps)
        self._keep = keep
        self._table = array("q")
        self._patches = array("q")
        for step in self.steps:
            if isinstance(step, Call):
                self._table.extend((_CALL, 0, step.kernel.address, step.address, *step.counts))
                for field, argument in step.patches:
                    self._patches.extend((field, *argument))
            elif isinstance(step, Post):
                self._table.extend((_POST, step.core, 0, step.job.address, *step.counts))
            elif isinstance(step, Wait):
                self._table.extend((_WAIT, step.core, step.later, 0, *NOTHING))
            else:
                self._table.extend((_EACH, 0, 0, step.address, *NOTHING))
        self._header = array("q", (_address(self._table), len(self.steps)))
        self._header.extend((_address(self._patches), len(self._patches) // 3))

    @property
    def address(self) -> int:
        return _address(self._header)

    def walk(self) -> Iterator[Step]:
        """Every step, those of jobs and bodies included."""
        for step in self.steps:
            yield step
            if isinstance(step, Post):
                yield from step.job.walk()
            elif isinstance(step, Each):
                for body in step.bodies.programs:
                    yield from body.walk()

    def counts(self) -> Counts:
        """What a run counts when every body runs once."""
        each = [step.counts for step in self.walk() if isinstance(step, Call | Post)]
        return Counts(*map(sum, zip(*each, strict=True)))

    def steps_by_address(self) -> dict[int, Call | Each]:
        return {step.address: step for step in self.walk() if isinstance(step, Call | Each)}

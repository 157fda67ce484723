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
    """Hands a job to a core's worker and goes on."""

    core: int
    job: "Program"
    counts: Counts = NOTHING


class Wait(NamedTuple):
    """Waits for the oldest job of a core that no earlier step has waited for."""

    core: int


class Each:
    """Runs the bodies whose numbers are listed in memory when a run reaches this step.

    `cells` is a `pm_list` of `csrc/pumice.h`: the address of the numbers, their count, and the
    executor's place among them. Bodies are numbered from 0, and may be added between runs.
    """

    is_rare = False
    """Whether most runs list nothing."""

    def __init__(self, cells: Array, *bodies: "Program") -> None:
        self._cells, self._table = cells, array("q")
        self._header = array("q", (0, 0, cells.ctypes.data))
        self.bodies: list[Program] = []
        for body in bodies:
            self.append(body)

    def append(self, body: "Program") -> None:
        table, bodies = self._table + array("q", (body.address,)), [*self.bodies, body]
        head = array("q", (_address(table), len(table)))
        # In one statement, so that Ctrl-C can't leave the header pointing at a freed table.
        self._header[:2], self._table, self.bodies = head, table, bodies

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
                self._table.extend((_WAIT, step.core, 0, 0, *NOTHING))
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
                for body in step.bodies:
                    yield from body.walk()

    def counts(self) -> Counts:
        """What a run counts when every body runs once."""
        each = [step.counts for step in self.walk() if isinstance(step, Call | Post)]
        return Counts(*map(sum, zip(*each, strict=True)))

    def steps_by_address(self) -> dict[int, Call | Each]:
        return {step.address: step for step in self.walk() if isinstance(step, Call | Each)}

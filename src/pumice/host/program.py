"""Programs: lists of steps in the form that the C executor replays."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pumice.host.call import NOTHING, Call, Counts

_CALL, _POST, _WAIT, _LOOP = range(4)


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


@dataclass(eq=False)
class Loop:
    """Runs bodies[start:stop], reading both bounds from int64 cells at each run.

    Bodies may be added between runs, so a program can follow a growing KV cache.
    """

    start_address: int
    stop_address: int

    def __post_init__(self) -> None:
        self.bodies: list[Program] = []
        self._table = array("q")
        self._header = array("q", (0, self.start_address, self.stop_address))

    def append(self, body: "Program") -> None:
        table = self._table + array("q", (body.address,))
        # In one statement, so that Ctrl-C can't leave the header pointing at a freed table.
        self._header[0], self._table, self.bodies = _address(table), table, [*self.bodies, body]

    @property
    def address(self) -> int:
        return _address(self._header)


class Repeat(Loop):
    """Runs one body as many times as the stop cell says, which is usually none.

    The body may raise that number while it runs. It is built only when a run first needs it.
    """

    def fill(self, body: "Program", most: int) -> None:
        table = array("q", (body.address,)) * most
        self._header[0], self._table, self.bodies = _address(table), table, [body]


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


Step = Call | Post | Wait | Loop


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
                self._table.extend((_LOOP, 0, 0, step.address, *NOTHING))
        self._header = array("q", (_address(self._table), len(self.steps)))
        self._header.extend((_address(self._patches), len(self._patches) // 3))

    @property
    def address(self) -> int:
        return _address(self._header)

    def walk(self) -> Iterator[Step]:
        """Every step, those of jobs and loops included."""
        for step in self.steps:
            yield step
            if isinstance(step, Post):
                yield from step.job.walk()
            elif isinstance(step, Loop):
                for body in step.bodies:
                    yield from body.walk()

    def counts(self) -> Counts:
        """What a run counts when each loop runs all of its bodies."""
        each = [step.counts for step in self.walk() if isinstance(step, Call | Post)]
        return Counts(*map(sum, zip(*each, strict=True)))

    def calls_by_address(self) -> dict[int, Call]:
        return {step.address: step for step in self.walk() if isinstance(step, Call)}

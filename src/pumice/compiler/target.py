"""What the compiler knows of the machine that it compiles for."""

from dataclasses import dataclass
from functools import cached_property

from pumice.compiler import timing
from pumice.compiler.families import CERTIFIED_FORMS, FAMILIES, FORMS, Form
from pumice.host.types import Precision


@dataclass(frozen=True)
class Target:
    """A kernel driver, or "cpu", with the cores in use and the self-test's verdicts."""

    driver: str
    cores: tuple[int, ...] = (0, 1, 2)
    mhz: float = 0  # 0: the driver's stock clock
    passed: frozenset[str] = frozenset()
    failed: frozenset[str] = frozenset()
    fitted: timing.Profile | None = None  # from this board's own timings
    may_round: bool = False  # whether `auto` may hold floats in fp16 between ops

    @cached_property
    def profile(self) -> timing.Profile:
        return self.fitted or timing.profile(self.driver, self.mhz)

    @property
    def shares_memory(self) -> bool:
        """Whether all cores reach the same buffers. Under rocket each has a file of its own."""
        return self.driver != "rocket"

    def allows(self, family: str) -> bool:
        return not self.objection(family)

    def objection(self, family: str) -> str:
        """Why a family may not be used, or nothing."""
        if self.driver == "cpu":
            return "the device is the CPU"
        if family in self.failed:
            return f"{family} failed this board's self-test"
        if family in self.passed or FAMILIES[family].sources(self.driver):
            return ""
        return f"{family} is opt-in under {self.driver}: run `pumice selftest` to enable it"

    def forms(self, precision: Precision) -> list[Form]:
        """The usable forms of matmul task, best first."""
        forms = [form for form in FORMS[self.driver] if form.precision is precision]
        return [form for form in forms if self.driver == "cpu" or self.allows(form.family)]

    def certified_forms(self, form: Form) -> list[Form]:
        """The usable forms that may stand in for `form` if the weight is resident."""
        forms = (each._replace(int8_rows=form.int8_rows) for each in CERTIFIED_FORMS[self.driver])
        return [f for f in forms if f.precision is form.precision and self.allows(f.family)]

    @property
    def links(self) -> bool:
        """Whether one submit runs several tasks, each of which names the next."""
        return self.driver == "rknpu" and self.allows("linked")

    def reuses_input(self, precision: Precision, *, with_readers: bool = False) -> bool:
        """Whether a task may compute on the input that the task before it left on chip.

        Only tasks that start the readers have done so, which under rocket all do.
        """
        has_run = self.driver == "rocket" or (with_readers and self.links)
        return precision is Precision.FLOAT16 and has_run and self.allows("reuse")


CPU = Target("cpu", cores=(0,))

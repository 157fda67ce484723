"""Rules and findings. A rule is a predicate whose docstring says what is wrong when it holds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Generic, TypeVar

from pumice.errors import HazardError
from pumice.isa.fields import Field
from pumice.isa.task import Task

_MOST_FIELDS_SHOWN = 8


class Severity(Enum):
    ERROR = "error"  # a known failure, or a setting whose effect is unknown
    WARNING = "warning"  # unattested or fragile, though some programs run with it


class Effect(Enum):
    """What a board would do."""

    HANG = "a board would hang"
    WRONG = "a board would give wrong results silently"
    HANG_OR_WRONG = "a board would hang or give wrong results"
    RISK = "a board may hang or give wrong results"
    UNKNOWN = "what a board would do is not modelled"


@dataclass(frozen=True)
class Finding:
    """A rule that task number `task` of a job breaks, with the values of the fields involved."""

    rule: str
    severity: Severity
    task: int
    fields: tuple[tuple[str, int], ...]
    problem: str
    effect: Effect

    def __str__(self) -> str:
        shown = [
            f"{name}={value:#x}" if value > 0xFFFF else f"{name}={value}"
            for name, value in self.fields[:_MOST_FIELDS_SHOWN]
        ]
        if len(self.fields) > len(shown):
            shown.append(f"{len(self.fields) - len(shown)} more")
        values = f" ({', '.join(shown)})" if shown else ""
        return f"task {self.task}: {self.rule}: {self.problem}{values}; {self.effect.value}"


class BrokenProgram(HazardError):
    """Command words that can't be read as tasks."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(str(finding))
        self.finding = finding


RULES: dict[str, "Rule"] = {}
"""Every rule by name, with those that only the PC or the memory can check."""


@dataclass(frozen=True)
class Rule:
    name: str
    severity: Severity
    effect: Effect
    problem: str
    fields: tuple[Field, ...] = ()

    def __post_init__(self) -> None:
        RULES[self.name] = self

    def finding(self, index: int, *fields: tuple[str, int]) -> Finding:
        return Finding(self.name, self.severity, index, fields, self.problem, self.effect)


Subject = TypeVar("Subject")
Verdict = bool | Sequence[Field]
"""Whether a rule is broken. A predicate may answer with the very fields that break it."""
Predicate = Callable[[Subject], Verdict]
Decorator = Callable[[Predicate[Subject]], Predicate[Subject]]


class Rules(Generic[Subject]):
    """The rules that judge one kind of subject. `error` and `warning` add a predicate to them."""

    def __init__(self) -> None:
        self._predicates: list[tuple[Rule, Predicate[Subject]]] = []

    def error(self, effect: Effect, *fields: Field) -> Decorator[Subject]:
        return lambda predicate: self._add(predicate, Severity.ERROR, effect, fields)

    def warning(self, *fields: Field) -> Decorator[Subject]:
        return lambda predicate: self._add(predicate, Severity.WARNING, Effect.RISK, fields)

    def _add(
        self,
        predicate: Predicate[Subject],
        severity: Severity,
        effect: Effect,
        fields: tuple[Field, ...],
    ) -> Predicate[Subject]:
        summary = (predicate.__doc__ or "").partition("\n")[0].rstrip(".")
        if not summary[1:2].isupper():  # which would make it a field's name
            summary = summary[:1].lower() + summary[1:]
        rule = Rule(predicate.__name__.replace("_", "-"), severity, effect, summary, fields)
        self._predicates.append((rule, predicate))
        return predicate

    def check(self, subject: Subject, task: Task, index: int = 0) -> list[Finding]:
        findings = []
        for rule, predicate in self._predicates:
            if verdict := predicate(subject):
                fields = rule.fields if isinstance(verdict, bool) else verdict
                findings.append(rule.finding(index, *((f.name, task[f]) for f in fields)))
        return findings

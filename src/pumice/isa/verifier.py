"""Checks a job's tasks against the hazards before they reach a device."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from pumice.errors import HazardError
from pumice.isa import lut
from pumice.isa.geometry import View, view
from pumice.isa.rules import convolution, output, pooling, scope, sequence, window
from pumice.isa.rules.table import Finding, Severity
from pumice.isa.task import Task


@lru_cache(maxsize=4096)
def _judge(seen: View) -> tuple[list[Finding], bool]:
    """The findings that need no addresses, and whether the other rules apply to this task."""
    task = seen.task
    if findings := scope.kinds.check(seen, task):
        return findings, False
    if seen.conv:
        subject = convolution.Subject(task, seen.conv)
        findings += convolution.rules.check(subject, task) + window.rules.check(subject, task)
    if seen.pool:
        findings += pooling.rules.check(seen.pool, task)
    else:
        findings += output.rules.check(seen, task) + scope.rules.check(seen, task)
    return findings + scope.registers.check(seen, task), True


class Verifier:
    """Checks the tasks of one job as they come."""

    def __init__(
        self, *, driver: str, pingpong: bool, allocation: sequence.Allocation | None = None
    ) -> None:
        self.history = sequence.History(driver, pingpong, allocation)
        self.checked = 0

    def check(self, task: Task, seen: View) -> list[Finding]:
        index, history = self.checked, self.history
        self.checked += 1
        if task.table_writes:
            history.table = lut.after(history.table, task.table_writes)
        alone, in_scope = _judge(seen)
        findings = [replace(finding, task=index) for finding in alone]
        if in_scope:
            findings += sequence.rules.check(sequence.Subject(task, seen, history), task, index)
            history.note(task, seen)
        return [finding for finding in findings if finding.rule not in task.waived]


def verify(
    tasks: Sequence[Task],
    *,
    driver: str,
    pingpong: bool = True,
    allocation: sequence.Allocation | None = None,
) -> list[Finding]:
    """Everything wrong with one job, in task order.

    `allocation` tells which kernel allocation holds an IOVA. Give it for a job that runs beside
    jobs on both other cores.
    """
    verifier = Verifier(driver=driver, pingpong=pingpong, allocation=allocation)
    return [finding for task in tasks for finding in verifier.check(task, view(task))]


def require_safe(
    tasks: Sequence[Task],
    *,
    driver: str,
    pingpong: bool = True,
    allocation: sequence.Allocation | None = None,
) -> None:
    """Raises `HazardError` on any finding: pumice's own programs may not draw even a warning."""
    findings = verify(tasks, driver=driver, pingpong=pingpong, allocation=allocation)
    if findings:
        errors_first = sorted(findings, key=lambda finding: finding.severity is Severity.WARNING)
        others = sorted({finding.rule for finding in findings} - {errors_first[0].rule})
        raise HazardError(f"{errors_first[0]}" + (f" (also {', '.join(others)})" if others else ""))

"""Runs probes on a board, safest first, each step on a newly opened driver."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np

from pumice.compiler.backend import Backend
from pumice.compiler.chain.submits import ReplacedTableError
from pumice.compiler.compile import Executable
from pumice.compiler.families import FAMILIES
from pumice.compiler.target import Target
from pumice.driver.discovery import open_driver
from pumice.driver.kernel import Driver
from pumice.driver.port import System
from pumice.errors import BusyError, DeviceError, OutOfMemoryError, PlacementError, PumiceError
from pumice.runtime.local import LocalProgram, LocalSite, backend_for
from pumice.runtime.selftest import nonfinite
from pumice.runtime.selftest.probe import Probe
from pumice.runtime.selftest.probes import PROBES
from pumice.runtime.selftest.record import (
    FAILED,
    HUNG,
    PASSED,
    SKIPPED,
    Identity,
    Record,
    Step,
    load,
    locked,
)
from pumice.runtime.traced import Traced

_CANARY = ("matmul.float16", "matmul.int8", "linked")
_UNFINISHED = "it started and never ended"


def in_order(driver: str) -> list[str]:
    """The families that a driver can run, with those that are likeliest to hang last."""
    names = [name for name in FAMILIES if any(driver in p.drivers for p in PROBES.get(name, ()))]
    names.sort(key=lambda name: not FAMILIES[name].sources(driver))
    return sorted(names, key=lambda name: FAMILIES[name].risky)


def error_of(result: Any, reference: Any) -> float:
    """The largest error, as a share of the reference's largest magnitude. NaN is the worst."""
    if isinstance(result, tuple):
        return max(map(error_of, result, reference))
    result, reference = np.asarray(result, np.float64), np.asarray(reference, np.float64)
    error = np.abs(result - reference).max() / (np.abs(reference).max() or 1)
    return float(np.nan_to_num(error, nan=np.inf, posinf=np.inf))


def _uses(executable: Executable, family: str) -> bool:
    if family == "linked":  # the driver's doing, so no node names it
        counts = executable.program.counts()
        return counts.tasks > counts.submits
    return any(family in note.families for note in executable.notes)


def _try_probe(backend: Backend, family: str, probe: Probe) -> tuple[str, str]:
    inputs = list(probe.inputs(np.random.default_rng(0)))
    try:
        traced = Traced(LocalSite(backend), probe.function, inputs, "npu", None, None)
    except PlacementError:
        return SKIPPED, "it needs a family that has not passed"
    assert isinstance(traced.program, LocalProgram)
    if not _uses(traced.program.executable, family):
        return SKIPPED, "the compiler has no use for it with the families that have passed"
    shapes = " and ".join("x".join(map(str, x.shape)) for x in inputs)
    reference = probe.reference(*inputs)
    if (error := error_of(traced.run(inputs, None), reference)) > probe.tolerance:
        return FAILED, f"error {error:.2g} on {shapes}, where {probe.tolerance:.2g} is allowed"
    inputs[0][..., -1] = inputs[0][..., -1] == 0
    if error_of(traced.run(inputs, None), reference) <= probe.tolerance:
        return FAILED, f"the control passed on {shapes}: a changed input left the result alone"
    return PASSED, ""


class Session:
    """Tests the NPU that `driver` has found. Nothing is submitted through `driver` itself."""

    def __init__(self, system: System, driver: Driver, emulated: bool) -> None:
        self.identity = Identity.of(system, driver, emulated)
        self.driver, self.cores, self.mhz = driver.name, driver.cores, driver.mhz
        self._system = system
        self._known_good: tuple[str, tuple[int, ...]] | None = None

    @contextmanager
    def _backend(
        self, family: str, cores: tuple[int, ...], allowed: set[str], alone: bool
    ) -> Iterator[Backend]:
        passed = frozenset({family, *allowed})
        target = Target(self.driver, cores, self.mhz, passed, frozenset(FAMILIES) - passed)
        with closing(open_driver(self._system, self.driver, cores)) as driver:
            backend = backend_for(driver, target)
            backend.guard = partial(driver.run, alone=alone)  # no second try hides a failure
            try:
                yield backend
            finally:
                backend.executor.close()

    def attempt(
        self,
        family: str,
        cores: tuple[int, ...],
        allowed: set[str],
        *,
        quick: bool = False,
        alone: bool = True,
    ) -> Step:
        """Runs a family's probes, or with `quick` its first, beside the `allowed` families.

        They run `alone`, or else another process's fault could be held against the family.
        """
        probes = [probe for probe in PROBES[family] if self.driver in probe.drivers]
        outcomes = []
        for probe in probes[: 1 if quick else None]:
            with self._backend(family, cores, allowed - set(probe.without), alone) as backend:
                try:
                    outcomes.append(_try_probe(backend, family, probe))
                except (OutOfMemoryError, BusyError):
                    raise
                except PumiceError as error:
                    hung = isinstance(error, DeviceError) and type(error) is not ReplacedTableError
                    outcomes.append((HUNG if hung else FAILED, str(error)))
            if outcomes[-1][0] in (FAILED, HUNG):
                return Step(family, cores, *outcomes[-1])
        right = sum(status == PASSED for status, _ in outcomes)
        if not right:
            return Step(family, cores, *outcomes[0])
        return Step(family, cores, PASSED, f"{right} probe(s) right, and as many controls rejected")

    def _noted(
        self, record: Record, family: str, cores: tuple[int, ...], allowed: set[str], quick: bool
    ) -> Step:
        before = record.steps
        record.put(Step(family, cores, HUNG, _UNFINISHED))
        try:
            step = self.attempt(family, cores, allowed, quick=quick)
            is_first = step.status == PASSED and cores == self.cores[:1] and not quick
            if is_first and family in nonfinite.FAMILIES:
                with self._backend(family, cores, set(), alone=True) as backend:
                    record.observed |= nonfinite.observe(backend, family)
        except (KeyboardInterrupt, DeviceError, MemoryError):
            record.steps = before  # the process lives and no job failed, so nothing is learnt
            record.save()
            raise
        record.put(step)
        if step.status == PASSED and not allowed and not self._known_good:
            self._known_good = (family, cores)
        return step

    def _require_life(self, culprit: Step) -> None:
        """A hang can outlast its job, and the next family would take the blame."""
        good = self._known_good
        if not good or self.attempt(*good, set(), quick=True).status != PASSED:
            raise DeviceError(
                f"the NPU stopped answering in the test of {culprit.family} ({culprit.detail}). "
                "Power the board off and on and run `pumice selftest`, which will skip that family"
            )

    def run(
        self, record: Record, only: Sequence[str], report: Callable[[Step], None] = lambda _: None
    ) -> None:
        """Tests each family on each core, then on all. One that has hung runs only if named."""
        known = in_order(self.driver)
        if unknown := [name for name in only if name not in known]:
            raise ValueError(
                f"{self.driver} has no family {unknown[0]!r}: choose from {', '.join(known)}"
            )
        groups = list(dict.fromkeys([*((core,) for core in self.cores), self.cores]))
        for index, family in enumerate(known):
            if family not in only and (only or family in record.hung()):
                continue
            if family in record.hung():
                record.steps = [step for step in record.steps if step.family != family]
            for cores in groups:
                target = record.target(self.driver, cores)
                allowed = set(filter(target.allows, known[:index]))
                report(step := self._noted(record, family, cores, allowed, quick=False))
                if step.status == HUNG:
                    self._require_life(step)
                    break

    def _canary(self) -> None:
        with locked(self.identity):
            record = load(self.identity)
            allowed: set[str] = set()
            tested = {step.family for step in record.steps}  # by a process that held the lock
            for family in [name for name in in_order(self.driver) if name in _CANARY]:
                if family in tested:
                    continue
                step = self._noted(record, family, self.cores, allowed, quick=True)
                if step.status == HUNG:
                    self._require_life(step)
                if step.status == PASSED:
                    allowed.add(family)

    def admit(self) -> Target:
        """What may be used here: runs the canary the first time, and one known job every time."""
        record = load(self.identity)
        if not record.steps or record.hung():  # a step may look hung because it is running now
            with suppress(OSError):  # a home that can't be written leaves only the known job
                self._canary()
            record = load(self.identity)
        target = record.target(self.driver, self.cores, self.mhz)
        if target.failed:
            warnings.warn(
                f"{', '.join(sorted(target.failed))} failed or hung on this board, so other "
                "programs or the CPU stand in. See `pumice selftest`",
                RuntimeWarning,
                stacklevel=4,
            )
        usable = [name for name in in_order(self.driver) if target.allows(name)]
        if usable:
            step = self.attempt(usable[0], self.cores, set(), quick=True, alone=False)
            if step.status in (FAILED, HUNG):
                raise DeviceError(
                    f"the NPU fails a small known job ({step.detail}). Stop other NPU programs, "
                    "power the board off and on, and run `pumice selftest`"
                )
        return target

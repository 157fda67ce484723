"""What is known of one board under one driver, in a JSON file that survives a hang.

The file is replaced whole and synced, so after a power cut it is the old one or the new one. A step
is written as hung before it starts and rewritten when it ends: one that never ends stays so.
"""

import fcntl
import hashlib
import itertools
import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from pumice.compiler import timing
from pumice.compiler.target import Target
from pumice.driver.board import read_text, soc
from pumice.driver.kernel import Driver
from pumice.driver.port import System
from pumice.errors import DeviceError
from pumice.host.draft import replacing, sync_folder
from pumice.host.homes import state_folder
from pumice.version import VERSION

FORMAT = 1
PASSED, FAILED, HUNG, SKIPPED = "passed", "failed", "hung", "skipped"

_MAX_BYTES = 1 << 20


class DamagedRecordError(DeviceError):
    """A stored result can't be understood."""


class Identity(NamedTuple):
    """Whom a result is for. `serial` is a digest, since reports are made public."""

    board: str
    serial: str
    driver: str
    emulated: bool

    @classmethod
    def of(cls, system: System, driver: Driver, emulated: bool) -> "Identity":
        model = (read_text(system, "/proc/device-tree/model") or "").strip("\0")
        serial = read_text(system, "/proc/device-tree/serial-number") or ""
        version = driver.describe().partition(" at ")[0]
        if driver.name == "rocket":  # its version is the kernel's
            version += " " + (read_text(system, "/proc/sys/kernel/osrelease") or "")
        return cls(model or soc(system) or "unknown", _digest(serial), version.strip(), emulated)

    @property
    def path(self) -> Path:
        words = ("emulator" if self.emulated else "board", self.driver, _digest(json.dumps(self)))
        return state_folder() / (re.sub(r"[^\w.]+", "-", " ".join(words)) + ".json")


class Step(NamedTuple):
    """One family on one core, or on several at once."""

    family: str
    cores: tuple[int, ...]
    status: str
    detail: str


@dataclass
class Record:
    identity: Identity
    steps: list[Step] = field(default_factory=list)
    fits: dict[str, dict[str, float]] = field(default_factory=dict)
    """The timing model's refitted parameters, by clock in MHz."""
    broken: list[str] = field(default_factory=list)
    """The families that were broken on purpose, on an emulator."""
    observed: dict[str, str] = field(default_factory=dict)
    """What the board did where no answer is right or wrong."""

    def put(self, step: Step) -> None:
        """Stores a step in place of any earlier run of it."""
        self.steps = [*(s for s in self.steps if s[:2] != step[:2]), step]
        self.save()

    def hung(self) -> dict[str, Step]:
        return {step.family: step for step in self.steps if step.status == HUNG}

    def target(self, driver: str, cores: tuple[int, ...], mhz: float = 0) -> Target:
        """A wrong result spares other cores that have each passed, but rocket picks its own."""
        good = {step[:2] for step in self.steps if step.status == PASSED}
        passed = {name for name, _ in good if all((name, (core,)) in good for core in cores)}
        failed = set(self.hung())
        for family, tested, status, _ in self.steps:
            spared = driver != "rocket" and family in passed and not set(tested) <= set(cores)
            if status == FAILED and not spared:
                failed.add(family)
        fitted = None
        if fit := self.fits.get(f"{mhz:g}"):
            known = {name: fit[name] for name in timing.Profile._fields if name in fit}
            fitted = timing.profile(driver, mhz)._replace(**known)
        return Target(driver, cores, mhz, frozenset(passed - failed), frozenset(failed), fitted)

    def as_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "pumice": VERSION,
            "identity": self.identity._asdict(),
            "steps": [step._asdict() for step in self.steps],
            "fits": self.fits,
            "broken": self.broken,
            "observed": self.observed,
        }

    def save(self) -> None:
        """Call it inside `locked`."""
        path = self.identity.path
        with replacing(path) as file:
            file.write(json.dumps(self.as_json(), indent=1).encode())
        sync_folder(path.parent.parent)  # the file's folder may itself be new


@contextmanager
def locked(identity: Identity) -> Iterator[None]:
    """Waits for any other process that is testing this board."""
    identity.path.parent.mkdir(parents=True, exist_ok=True)
    with identity.path.with_suffix(".lock").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def load(identity: Identity) -> Record:
    """The stored record, or an empty one. It never changes the file."""
    path = identity.path
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except (FileNotFoundError, NotADirectoryError):
        return Record(identity)
    except OSError as error:
        if not os.path.exists(path):  # a home that isn't ours, as in many containers
            return Record(identity)
        raise DeviceError(f"can't read {path}: {error.strerror}. Check its owner") from error
    try:
        if len(content) > _MAX_BYTES:
            raise ValueError("it is larger than 1 MiB")
        return _parse(identity, json.loads(content))
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise DamagedRecordError(
            f"the self-test's result {path} is damaged ({cause}). "
            "Run `pumice selftest`, which keeps the file under another name and starts again"
        ) from None


def set_aside(identity: Identity) -> Path:
    """Renames a damaged file, and never over an earlier one."""
    names = (identity.path.with_suffix(f".damaged-{number}") for number in itertools.count(1))
    return identity.path.rename(next(name for name in names if not name.exists()))


def _parse(identity: Identity, data: dict[str, Any]) -> Record:
    if data["format"] > FORMAT:
        raise DeviceError(f"{identity.path} is from a newer pumice: upgrade, or move the file away")
    if Identity(**data["identity"]) != identity:
        raise ValueError("it is for another board or driver")
    steps = [
        Step(str(s["family"]), tuple(map(int, s["cores"])), s["status"], str(s["detail"]))
        for s in data["steps"]
    ]
    if not {step.status for step in steps} <= {PASSED, FAILED, HUNG, SKIPPED}:
        raise ValueError("a step has an unknown status")
    if not all(0 < value < math.inf for fit in data["fits"].values() for value in fit.values()):
        raise ValueError("a timing parameter is not a positive number")
    observed = {name: str(value) for name, value in data.get("observed", {}).items()}
    return Record(identity, steps, data["fits"], list(map(str, data["broken"])), observed)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]

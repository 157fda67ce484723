"""Breaks families on an emulated board, to show that the self-test finds them.

The emulator knows tasks only by their registers. So a family is the kinds of task that its probes
run on a healthy machine, less those that the families before it have run.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import closing
from functools import cache

from pumice.driver.discovery import open_driver
from pumice.emulator.machine import Machine
from pumice.graph.slices import SAFE_SLICE
from pumice.host.types import Precision
from pumice.isa.geometry import view
from pumice.isa.registers import DPU
from pumice.isa.task import Task
from pumice.runtime.selftest.run import Session, in_order

_STAGES = (DPU.BS_CFG, DPU.BN_CFG, DPU.EW_CFG)


def _kind(task: Task) -> Hashable:
    """What a task does, whatever its sizes. Only int4's families differ in those."""
    seen = view(task)
    if seen.pool:
        return seen.pool.precision
    product = seen.conv and (seen.conv.precision, seen.conv.reuses_features)
    window = seen.conv and (seen.conv.is_image, seen.conv.depthwise)
    in_rows = bool(task[DPU.DATA_CUBE_NOTCH_ADDR.notch_addr_0])
    stages = tuple(task.values.get(register.offset) for register in _STAGES)
    int4_form = None
    if (conv := seen.conv) and conv.precision is Precision.INT4:
        int4_form = "panels" if conv.width > 1 and conv.height > 1 else conv.depth > SAFE_SLICE
    return product, window, int4_form, seen.in_precision, seen.out_precision, in_rows, stages


@cache
def _kinds(driver: str) -> dict[str, set[Hashable]]:
    machine, seen = Machine(driver), set()

    def note(task: Task) -> bool:
        seen.add(_kind(task))
        return False

    machine.faults.corrupt = note
    with closing(open_driver(machine, driver)) as opened:
        session = Session(machine, opened, emulated=True)
    kinds: dict[str, set[Hashable]] = {}
    for family in in_order(driver):
        earlier = set(seen)
        session.attempt(family, (0,), set(kinds))
        kinds[family] = seen - earlier
    return kinds


def _follows_a_link(machine: Machine) -> Callable[[], bool]:
    """Tells, when asked once for each task, whether the one before it was of the same submit."""
    last = None

    def follows() -> bool:
        nonlocal last
        before, last = last, machine.counters.submits
        return before == last

    return follows


def break_families(machine: Machine, families: Sequence[str]) -> None:
    """Makes every task of these families write wrong results."""
    if not families:
        return
    kinds = _kinds(machine.settings.driver)
    if unknown := [name for name in families if name not in kinds]:
        raise ValueError(f"no family is called {unknown[0]!r}: choose from {', '.join(kinds)}")
    if shared := [name for name in families if name != "linked" and not kinds[name]]:
        raise ValueError(f"{shared[0]} has no kind of task of its own: break another family")
    broken = set().union(*(kinds[name] for name in families))
    follows = _follows_a_link(machine) if "linked" in families else lambda: False
    machine.faults.corrupt = lambda task: follows() or _kind(task) in broken

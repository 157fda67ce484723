"""Arms an emulated machine with one fault at a chosen event, and counts the events of a call."""

import gc
from dataclasses import fields

from pumice.emulator.faults import Faults

# Each fault, and the count of the events that it spares.
SPARED = {
    "timeouts": "spared_jobs",
    "cancellations": "spared_jobs",
    "foreign_resets": "spared_jobs",
    "allocation_failures": "spared_allocations",
    "sync_failures": "spared_syncs",
    "interrupted_requests": "spared_requests",
}
JOB_FAULTS = ["timeouts", "cancellations", "foreign_resets"]
_PLENTY = 10**6


def arm(machine, fault, after=0, count=1):
    setattr(machine.faults, SPARED[fault], after)
    setattr(machine.faults, fault, count)


def disarm(machine):
    for field in fields(Faults)[1:]:
        setattr(machine.faults, field.name, field.default)


def events(machine, action, *faults):
    """For each of some faults, how many chances it has in `action()`."""
    for fault in faults:
        arm(machine, fault, after=_PLENTY)
    action()
    chances = {fault: _PLENTY - getattr(machine.faults, SPARED[fault]) for fault in faults}
    disarm(machine)
    return chances


def held(npu):
    """The bytes of a device's live buffers, once garbage is gone."""
    gc.collect()
    return npu.stats.bytes_allocated


def assert_all_freed(machine):
    """For a machine whose devices are closed. The kernel must never have objected either."""
    counters = machine.counters
    assert (counters.bytes_allocated, counters.bytes_leaked, counters.resets) == (0, 0, 0)
    assert set(machine.log) <= {"job timeout: soft reset"}
    assert not machine._kernel.node_lock.holders

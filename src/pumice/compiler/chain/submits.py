"""Cuts one core's tasks into submits, in the orders that have run under rknpu.

ork-driver reports that integer tasks work in some orders and hang a board in others:

- An int8 element-wise task or an integer table works when it is linked behind a product. Where
  there is none, a tiny product of zeros is put in front of it.
- An int16 task with two operands works only in a submit of its own.
- An integer table is loaded in one submit, and used in the next. Another program could replace it
  between the two, so the second submit ends by looking up known values, which the CPU compares.

Under rocket no task is linked, and each loads its own table.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pumice.compiler.chain.bank import Block
from pumice.compiler.chain.emit import FEATURES, OUTPUT, SOURCE, WEIGHTS, Load, Spot, Step
from pumice.compiler.chain.forms import fixed
from pumice.compiler.chain.values import BLOCK, ROWS_DEPTH_UNIT
from pumice.compiler.schedule import JOB_TASKS, JOB_US
from pumice.compiler.target import Target
from pumice.compiler.tasks import output
from pumice.compiler.tasks.matmul import Layout, Matrix, convolution
from pumice.compiler.tasks.tables import Table
from pumice.errors import FaultError
from pumice.host.call import Call
from pumice.host.types import ATOM, Array, Precision
from pumice.isa.geometry import view, workload
from pumice.isa.lut import REACH

INT8, INT16 = Precision.INT8, Precision.INT16

_ZEROS = np.zeros((ROWS_DEPTH_UNIT, BLOCK), np.int8)
_WITNESS_VALUES = 256


class ReplacedTableError(FaultError):
    """A lookup of known values went wrong. Like any fault, it makes the call run again alone."""


class Witness(NamedTuple):
    """Where a submit writes what it found in its table, and what that must be."""

    spot: Spot
    expected: Array

    def check(self) -> Call:
        size = self.expected.nbytes
        call = Call("check_equal", x=self.spot.address, expected=self.expected, size=size)
        cause = "a lookup table gave wrong values, as it would if another program had replaced it"
        call.explain = lambda _: ReplacedTableError(cause)
        return call


@dataclass
class _Submit:
    """`loaded` is its first step whose table a submit before it must load."""

    steps: list[Step] = field(default_factory=list)
    microseconds: float = 0
    loaded: Step | None = None
    loads_tables: bool = False
    is_closed: bool = False


class Submits:
    """`jobs` has the steps of each submit. `cores` is how many cores work at the same time."""

    def __init__(self, target: Target, load: Load, cores: int) -> None:
        self._target, self._load, self._cores = target, load, cores
        self.jobs: list[list[Step]] = []
        self.witnesses: list[Witness] = []
        submits = [_Submit()]
        for step in load.steps:
            if not self._fits(submits[-1], step):
                submits.append(_Submit())
            self._append(submits[-1], step)
        for submit in submits:
            if submit.loaded:
                self._load_table_before(submit, submit.loaded)
            self.jobs.append(submit.steps)

    def _needs_load(self, step: Step) -> bool:
        is_integer = not view(step.task).precision.is_float
        return self._target.links and step.table is not None and is_integer

    def _stands_alone(self, step: Step) -> bool:
        seen = view(step.task)
        return self._target.links and seen.precision is INT16 and seen.ew.from_memory

    def _duration(self, step: Step) -> float:
        return self._target.profile.task(workload(step.task), self._cores)

    def _fits(self, submit: _Submit, step: Step) -> bool:
        if not submit.steps:
            return True
        # The step and a witness may each need a product in front.
        is_full = len(submit.steps) + (4 if self._target.links else 1) > JOB_TASKS
        is_full |= submit.microseconds + self._duration(step) > JOB_US
        if is_full or submit.is_closed or self._stands_alone(step):
            return False
        if step.table and submit.loaded:
            return step.table is submit.loaded.table
        return not (self._needs_load(step) and submit.loads_tables)

    def _append(self, submit: _Submit, step: Step) -> None:
        if self._lacks_product(submit, step):
            submit.steps.append(self._tiny_product())
        if self._needs_load(step):
            output.use_loaded_table(step.task)
            submit.loaded = submit.loaded or step
        submit.steps.append(step)
        submit.microseconds += self._duration(step)
        submit.loads_tables |= bool(step.task.table_writes)
        submit.is_closed = self._stands_alone(step)

    def _lacks_product(self, submit: _Submit, step: Step) -> bool:
        """An int8 task has followed int8 products, and an int16 table fp16 ones as well."""
        seen = view(step.task)
        if not self._target.links or seen.conv or seen.precision.is_float:
            return False
        before = view(submit.steps[-1].task).conv if submit.steps else None
        if seen.precision is INT8:
            return not before or before.precision is not INT8
        return not before and not self._stands_alone(step)

    def _tiny_product(self) -> Step:
        depth, columns = _ZEROS.shape
        a = Matrix(INT8, 1, depth, Layout.ROWS)
        c = Matrix(Precision.INT32, 1, columns, Layout.ROWS)
        zeros = self._load.weights.place(Block(_ZEROS, INT8, range(depth), range(columns)))
        spots = {FEATURES: zeros, WEIGHTS: zeros, OUTPUT: self._load.internal.take(c.nbytes)}
        return Step(convolution(a, c, self._target.driver), spots)

    def _load_table_before(self, submit: _Submit, user: Step) -> None:
        assert user.table
        atom = self._load.internal.take(ATOM)
        self.jobs.append([Step(output.load_task(user.table), {SOURCE: atom, OUTPUT: atom})])
        self._append(submit, self._witness(user.table, view(user.task).precision))

    def _witness(self, table: Table, precision: Precision) -> Step:
        """A lookup of evenly spaced entries, over the whole table."""
        codes = np.arange(_WITNESS_VALUES) - _WITNESS_VALUES // 2
        spacing = 2 * REACH // _WITNESS_VALUES
        probe = Table(table.entries, 1 << 14, shift=15 - spacing.bit_length(), gain=table.gain)
        expected = np.rint(table.at(codes * spacing) * table.gain.multiplier / 2**table.gain.shift)
        limits = np.iinfo(precision.dtype)

        c = Matrix(precision, 8, _WITNESS_VALUES // 8, Layout.WIDE)
        task = output.standalone(c)
        output.set_table(task, probe, precision)
        row = Matrix(precision, 1, _WITNESS_VALUES, Layout.ROWS)
        source = self._load.stage(fixed(codes[None].astype(precision.dtype)), range(1), 0, row)
        found = self._load.outputs.take(c.nbytes)
        expected = expected.clip(limits.min, limits.max).astype(precision.dtype)
        self.witnesses.append(Witness(found, expected))
        return Step(task, {SOURCE: source, OUTPUT: found}, table=probe)

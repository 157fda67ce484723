"""Small matmuls built straight on a Driver, with no planner or executor in between."""

import numpy as np

from pumice.compiler.tasks.matmul import Layout, Matrix, matmul_task
from pumice.driver.base import Role
from pumice.driver.discovery import open_driver
from pumice.emulator.machine import Machine
from pumice.host.types import Precision
from support.layouts import packed

ROWS, SIDE = 4, 32
HALVES = Matrix(Precision.FLOAT16, ROWS, SIDE, Layout.TALL)


def boot(name, cores=None, *, strict=True, **options):
    machine = Machine(name, strict=strict, **options)
    return machine, open_driver(machine, cores=cores)


def run(calls):
    for call in calls:
        call.run()


def as_cube(matrix):
    return matrix.astype("f2").reshape(ROWS, -1, 8).transpose(1, 0, 2).ravel().view("u1")


def from_cube(buffer):
    return buffer.data.view("f2").reshape(-1, ROWS, 8).transpose(1, 0, 2).reshape(ROWS, SIDE)


class Chain:
    """Multiplies small integers by one permutation matrix, again and again, exactly.

    `route` names the buffer that each task writes, and the next one reads. The last is the result.
    """

    def __init__(self, driver, route="c", core=None, seed=0, weight_size=0):
        self.driver = driver
        self.core = driver.cores[0] if core is None else core
        self.random = np.random.default_rng(seed)
        self.b = np.eye(SIDE, dtype="f2")[self.random.permutation(SIDE)]
        self.input = self.allocate(Role.INPUT)
        self.weights = self.pack(weight_size)
        roles = dict.fromkeys(route, Role.INTERNAL) | {route[-1]: Role.OUTPUT}
        self.written = {name: self.allocate(role) for name, role in roles.items()}
        self.output = self.written[route[-1]]
        stops = [self.input, *(self.written[name] for name in route)]
        self.tasks = [self.task(stops[i], stops[i + 1]) for i in range(len(route))]

    def allocate(self, role, size=HALVES.nbytes):
        return self.driver.allocate(size, self.driver.window(self.core), role)

    def pack(self, size=0):
        data = packed(self.b, Precision.FLOAT16)
        weights = self.allocate(Role.WEIGHT, size or data.size)
        weights.data[: data.size] = data
        run(self.driver.flush(weights.span(0, data.size)))
        return weights

    def task(self, source, target, weights=None):
        weights = weights or self.weights
        places = {"features": source.iova, "weights": weights.iova, "output": target.iova}
        return matmul_task(HALVES, HALVES, self.driver.name, **places)

    def job(self, tasks=None, **changes):
        listed = {
            "reads": [self.input, self.weights],
            "writes": list(self.written.values()),
            "results": [self.output.span()],
        }
        return self.driver.job(self.core, tasks or self.tasks, **listed | changes)

    def feed(self, *, flush=True):
        """Writes a new input, and returns the right result."""
        a = self.random.integers(1, 100, (ROWS, SIDE))
        self.input.data[:] = as_cube(a)
        if flush:
            run(self.driver.flush(self.input.span()))
        return a @ np.linalg.matrix_power(self.b.astype(int), len(self.tasks))

    def check(self, *jobs):
        expected = self.feed()
        for job in jobs or [self.job()]:
            run(job.calls)
        np.testing.assert_array_equal(from_cube(self.output), expected)

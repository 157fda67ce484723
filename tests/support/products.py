"""One small int8 product, staged through a bare client, that tests then mishandle."""

import numpy as np

from pumice.host.types import Precision
from pumice.isa import encoding
from support import raw_tasks
from support.ioctls import RknpuClient, client
from support.layouts import packed, random_matrix

ROWS, DEPTH, COLUMNS = 4, 64, 32
MACS = ROWS * DEPTH * COLUMNS
RESULT_BYTES = 4 * ROWS * COLUMNS


class Product:
    """`count` tasks that each write the same product to a place of their own.

    The buffers named in `unsynced` are written and not flushed.
    """

    def __init__(self, user, count=1, *, linked=None, unsynced=(), seed=0):
        self.user, self.machine, self.count = user, user.machine, count
        self.on_rknpu = isinstance(user, RknpuClient)
        self.b = random_matrix((DEPTH, COLUMNS), Precision.INT8, seed + 100)
        self.guard = user.create(4096)
        self.input, self.weights = user.create(4096), user.create(4096)
        self.output = user.create(RESULT_BYTES * count)
        self.tasks = [self.task(index) for index in range(count)]
        self.commands = user.create(encoding.encoded_size(self.tasks))
        self.linked = self.on_rknpu if linked is None else linked
        self.weights.put(packed(self.b, Precision.INT8))
        self.write_input(seed)
        self.write_commands()
        for name in {"input", "weights", "commands"} - set(unsynced):
            user.flush(getattr(self, name))
        if self.on_rknpu:
            self.descriptors = user.describe(self.listed)

    def task(self, index, **addresses):
        usual = {"a": self.input.iova, "b": self.weights.iova}
        usual["c"] = self.output.iova + index * RESULT_BYTES
        layouts = {"reads": "rows", "writes": "rows"}
        return raw_tasks.matmul(
            ROWS, DEPTH, COLUMNS, Precision.INT8, **layouts, **usual | addresses
        )

    def write_input(self, seed):
        a = random_matrix((ROWS, DEPTH), Precision.INT8, seed)
        self.input.put(a)
        self.expected = a.astype(np.int32) @ self.b

    def write_commands(self):
        words, addresses = encoding.encode(self.tasks, self.commands.iova, linked=self.linked)
        self.commands.put(words)
        self.listed = list(zip(addresses, map(encoding.length, self.tasks), strict=True))

    def reprogram(self, *tasks):
        self.tasks = list(tasks)
        self.write_commands()
        self.user.flush(self.commands)

    @property
    def inputs(self):
        return [self.input, self.weights, self.commands]

    def submit(self, **fields):
        if self.on_rknpu:
            return self.user.submit(self.descriptors, fields.pop("count", self.count), **fields)
        return self.user.submit(self.listed, self.inputs, [self.output], **fields)

    def seen(self):
        """Which tasks' results the CPU finds right, as it sees them now."""
        results = self.output.data[: RESULT_BYTES * self.count].view(np.int32)
        return (results.reshape(-1, ROWS, COLUMNS) == self.expected).all((1, 2)).tolist()

    def right(self):
        self.user.invalidate(self.output)
        return self.seen()

    def run(self, **fields):
        """Whether a submit gives every result."""
        self.submit(**fields)
        return all(self.right())


def product(driver="rknpu", count=1, *, linked=None, unsynced=(), **options):
    return Product(client(driver, **options), count, linked=linked, unsynced=unsynced)

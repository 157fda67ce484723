"""One emulated core on flat memory, with no kernel in between."""

import numpy as np

from pumice.emulator.npu.core import Core, Fault
from pumice.isa import encoding

BASE = 0x10000


class FlatMemory:
    def __init__(self, regions):
        self.regions = [(iova, np.zeros(size, np.uint8)) for iova, size in regions]

    def bytes(self, iova, size):
        for start, data in self.regions:
            if start <= iova and iova + size <= start + data.size:
                return data[iova - start : iova - start + size]
        raise Fault(f"{size} bytes at {iova:#x} are not mapped")

    def resolve(self, iova, size, *, write):
        return self.bytes(iova, size).ctypes.data


class Bench:
    def __init__(self, *, foreign=False, strict=False, driver="rknpu", size=1 << 23):
        self.memory = FlatMemory([(BASE, size)])
        self.warnings = []
        self.core = Core(
            0, driver=driver, foreign=foreign, warn=self.warnings.append, strict=strict
        )
        self._free = BASE

    def reserve(self, size):
        iova = self._free
        self._free += size + -size % 64 + 64
        return iova

    def put(self, array, iova=None):
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        iova = self.reserve(data.size) if iova is None else iova
        self.memory.bytes(iova, data.size)[:] = data
        return iova

    def get(self, iova, dtype, count):
        return self.memory.bytes(iova, count * np.dtype(dtype).itemsize).view(dtype).copy()

    def start(self, *tasks, linked=True, pingpong=False):
        iova = self.reserve(encoding.encoded_size(tasks))
        self.put(encoding.encode(tasks, iova, linked=linked).words, iova)
        self.core.begin_job(pingpong)
        amount = encoding.amount(encoding.length(tasks[0]))
        return self.core.start(self.memory, iova, amount, len(tasks))

    def run(self, *tasks, **options):
        return list(self.start(*tasks, **options))

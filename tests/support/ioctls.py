"""Bare clients of the two kernel drivers: one ioctl a method, and no care taken."""

import ctypes
import time
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pytest

from pumice.driver import abi
from pumice.emulator.machine import Machine

DATA_FLAGS, TASK_FLAGS = 0x403, 0x40B


@dataclass(eq=False)
class Bo:
    handle: int
    iova: int
    data: np.ndarray
    obj_addr: int = 0

    def put(self, array, offset=0):
        raw = np.frombuffer(array, np.uint8)
        self.data[offset : offset + raw.size] = raw


class RknpuClient:
    def __init__(self, machine):
        self.machine = machine
        self.port = machine.open(machine.npu_node)

    def create(self, size, flags=DATA_FLAGS, *, sync=True, **fields):
        create = abi.RknpuMemCreate(flags=flags, size=size, **fields)
        self.port.ioctl(abi.RKNPU_MEM_CREATE, create)
        where = abi.RknpuMemMap(handle=create.handle)
        self.port.ioctl(abi.RKNPU_MEM_MAP, where)
        data = self.port.mmap(where.offset, create.size)
        bo = Bo(create.handle, create.dma_addr, data, create.obj_addr)
        if sync and flags & abi.MemFlag.CACHEABLE:
            self.sync(bo, 3)
        return bo

    def free(self, bo):
        self.port.munmap(bo.data)
        self.port.ioctl(abi.RKNPU_MEM_DESTROY, abi.RknpuMemDestroy(bo.handle, 0, bo.obj_addr))

    def sync(self, bo, flags, offset=0, size=None):
        size = bo.data.size - offset if size is None else size
        self.port.ioctl(abi.RKNPU_MEM_SYNC, abi.RknpuMemSync(flags, 0, bo.obj_addr, offset, size))

    def flush(self, bo):
        self.sync(bo, abi.SyncFlag.TO_DEVICE)

    def invalidate(self, bo):
        self.sync(bo, abi.SyncFlag.FROM_DEVICE)

    def action(self, action, value=0):
        request = abi.RknpuAction(action, value)
        self.port.ioctl(abi.RKNPU_ACTION, request)
        return request.value

    def describe(self, tasks, int_mask=abi.INT_DPU):
        """An array of descriptors, from each task's address and words."""
        array = self.create(len(tasks) * ctypes.sizeof(abi.RknpuTask), TASK_FLAGS)
        rows = [
            abi.RknpuTask(int_mask=int_mask, regcfg_amount=words - 4, regcmd_addr=address)
            for address, words in tasks
        ]
        array.put((abi.RknpuTask * len(rows))(*rows))
        return array

    def request(self, array, count=1, *, ranges=None, **fields):
        usual = {"flags": 5, "timeout": 6000, "task_number": count, "core_mask": 1}
        submit = abi.RknpuSubmit(**{"task_obj_addr": array.obj_addr, **usual, **fields})
        for slot, pair in enumerate(ranges or [(0, count)] * 3):
            submit.subcore_task[slot] = pair
        return submit

    def submit(self, array, count=1, **fields):
        request = self.request(array, count, **fields)
        self.port.ioctl(abi.RKNPU_SUBMIT, request)
        return request


class RocketClient:
    def __init__(self, machine):
        self.machine = machine
        self.port = machine.open(machine.npu_node)

    def create(self, size):
        create = abi.RocketCreateBo(size=size)
        self.port.ioctl(abi.ROCKET_CREATE_BO, create)
        data = self.port.mmap(create.offset, size + -size % abi.PAGE)
        return Bo(create.handle, create.dma_address, data)

    def free(self, bo):
        self.port.munmap(bo.data)
        self.port.ioctl(abi.DRM_GEM_CLOSE, abi.DrmGemClose(bo.handle))

    def flush(self, bo):
        self.port.ioctl(abi.ROCKET_FINI_BO, abi.RocketFiniBo(bo.handle))

    def invalidate(self, bo, deadline=None):
        deadline = time.monotonic_ns() + 60 * 10**9 if deadline is None else deadline
        return self.port.ioctl(abi.ROCKET_PREP_BO, abi.RocketPrepBo(bo.handle, 0, deadline))

    def request(self, tasks, inputs, outputs, job=None, **fields):
        """`job` and `fields` replace fields of the job and of the submit."""
        rows = (abi.RocketTask * len(tasks))(*tasks)
        ins, outs = (np.array([bo.handle for bo in bos], "u4") for bos in (inputs, outputs))
        pointers = ctypes.addressof(rows), ins.ctypes.data, outs.ctypes.data
        one = abi.RocketJobExtended(*pointers, len(tasks), 8, len(ins), len(outs))
        for name, value in (job or {}).items():
            setattr(one, name, value)
        usual = {"jobs": ctypes.addressof(one), "job_count": 1, "job_struct_size": 48}
        submit = abi.RocketSubmit(**usual | fields)
        submit.kept = rows, ins, outs, one
        return submit

    def submit(self, tasks, inputs, outputs, job=None, **fields):
        request = self.request(tasks, inputs, outputs, job, **fields)
        return self.port.ioctl(abi.ROCKET_SUBMIT, request)


def connect(machine):
    return (RknpuClient if machine.settings.driver == "rknpu" else RocketClient)(machine)


def client(driver="rknpu", **options):
    return connect(Machine(driver, **options))


@contextmanager
def fails_with(number):
    """The ioctl gives this errno and no diagnosis."""
    with pytest.raises(OSError) as caught:
        yield
    assert caught.value.errno == number, caught.value

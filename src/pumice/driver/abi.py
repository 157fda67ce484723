"""The ioctls of the DRM core, the vendor's `rknpu` driver and mainline `rocket`.

Layouts are those of 64-bit Linux, from its `drm.h` and `rocket_accel.h`, from `rknpu_ioctl.h`
of airockchip/rknn-llm, and for the patched `rocket`, from gregordinary/rocket-userspace.
"""

import ctypes
from ctypes import Structure
from ctypes import c_int32 as s32
from ctypes import c_int64 as s64
from ctypes import c_uint32 as u32
from ctypes import c_uint64 as u64
from enum import IntEnum, IntFlag
from typing import Any

PAGE = 4096
CACHE_LINE = 64
WINDOW = 1 << 32
"""The bytes that a job can address, since a register holds 32 bits."""

SUBCORE_SLOTS = {1: {0: 0}, 2: {1: 1}, 4: {2: 2}, 3: {0: 0, 1: 1}, 7: {0: 2, 1: 3, 2: 4}}
"""For each core mask that rknpu starts, the slot of `subcore_task` that each core reads."""

WRITE = 1
"""The direction bit of a request whose argument the kernel reads."""
READ = 2
"""The direction bit of a request whose argument the kernel writes."""


def request(direction: int, number: int, argument: type[Structure]) -> int:
    """The code of a DRM request."""
    return direction << 30 | ctypes.sizeof(argument) << 16 | ord("d") << 8 | number


def number_of(code: int) -> int:
    """The part of a request by which the DRM core dispatches it."""
    return code & 0xFF


def size_of(code: int) -> int:
    """The bytes of the argument that a request declares."""
    return code >> 16 & 0x3FFF


def _fields(**types: Any) -> tuple[tuple[str, Any], ...]:
    return tuple(types.items())


# The DRM core


class DrmVersion(Structure):
    _fields_ = _fields(
        version_major=s32,
        version_minor=s32,
        version_patchlevel=s32,
        name_len=u64,
        name=u64,
        date_len=u64,
        date=u64,
        desc_len=u64,
        desc=u64,
    )


class DrmGemClose(Structure):
    _fields_ = _fields(handle=u32, pad=u32)


class DrmGemFlink(Structure):
    _fields_ = _fields(handle=u32, name=u32)


class DrmPrimeHandle(Structure):
    _fields_ = _fields(handle=u32, flags=u32, fd=s32)


DRM_VERSION = request(WRITE | READ, 0x00, DrmVersion)
DRM_GEM_CLOSE = request(WRITE, 0x09, DrmGemClose)
DRM_GEM_FLINK = request(WRITE | READ, 0x0A, DrmGemFlink)
DRM_PRIME_HANDLE_TO_FD = request(WRITE | READ, 0x2D, DrmPrimeHandle)
DRM_PRIME_FD_TO_HANDLE = request(WRITE | READ, 0x2E, DrmPrimeHandle)

DRM_COMMAND_BASE = 0x40
"""The first number of a driver's own requests. Every driver starts here."""


# rknpu


class RknpuAction(Structure):
    _fields_ = _fields(flags=u32, value=u32)


class RknpuTask(Structure):
    _fields_ = _fields(
        flags=u32,
        op_idx=u32,
        enable_mask=u32,
        int_mask=u32,
        int_clear=u32,
        int_status=u32,
        regcfg_amount=u32,
        regcfg_offset=u32,
        regcmd_addr=u64,
    )


class RknpuSubcoreTask(Structure):
    _fields_ = _fields(task_start=u32, task_number=u32)


class RknpuSubmit(Structure):
    """Before 0.9.6 the size is the same, and the domain and the elapsed time are unused."""

    _fields_ = _fields(
        flags=u32,
        timeout=u32,
        task_start=u32,
        task_number=u32,
        task_counter=u32,
        priority=s32,
        task_obj_addr=u64,
        iommu_domain_id=u32,
        reserved=u32,
        task_base_addr=u64,
        hw_elapse_time=s64,
        core_mask=u32,
        fence_fd=s32,
        subcore_task=RknpuSubcoreTask * 5,
    )


class RknpuMemCreateOld(Structure):
    """Before 0.9.6."""

    _fields_ = _fields(handle=u32, flags=u32, size=u64, obj_addr=u64, dma_addr=u64, sram_size=u64)


class RknpuMemCreate(Structure):
    _fields_ = (*RknpuMemCreateOld._fields_, *_fields(iommu_domain_id=s32, core_mask=u32))


class RknpuMemMap(Structure):
    _fields_ = _fields(handle=u32, reserved=u32, offset=u64)


class RknpuMemDestroy(Structure):
    _fields_ = _fields(handle=u32, reserved=u32, obj_addr=u64)


class RknpuMemSync(Structure):
    _fields_ = _fields(flags=u32, reserved=u32, obj_addr=u64, offset=u64, size=u64)


RKNPU_ACTION = request(WRITE | READ, DRM_COMMAND_BASE, RknpuAction)
RKNPU_SUBMIT = request(WRITE | READ, DRM_COMMAND_BASE + 1, RknpuSubmit)
RKNPU_MEM_CREATE = request(WRITE | READ, DRM_COMMAND_BASE + 2, RknpuMemCreate)
RKNPU_MEM_CREATE_OLD = request(WRITE | READ, DRM_COMMAND_BASE + 2, RknpuMemCreateOld)
RKNPU_MEM_MAP = request(WRITE | READ, DRM_COMMAND_BASE + 3, RknpuMemMap)
RKNPU_MEM_DESTROY = request(WRITE | READ, DRM_COMMAND_BASE + 4, RknpuMemDestroy)
RKNPU_MEM_SYNC = request(WRITE | READ, DRM_COMMAND_BASE + 5, RknpuMemSync)


class MemFlag(IntFlag):
    NON_CONTIGUOUS = 1 << 0
    CACHEABLE = 1 << 1
    WRITE_COMBINE = 1 << 2
    KERNEL_MAPPING = 1 << 3
    IOMMU = 1 << 4
    ZEROING = 1 << 5
    SECURE = 1 << 6
    DMA32 = 1 << 7
    TRY_ALLOC_SRAM = 1 << 8
    TRY_ALLOC_NBUF = 1 << 9
    IOMMU_LIMIT_IOVA_ALIGNMENT = 1 << 10


class SyncFlag(IntFlag):
    TO_DEVICE = 1 << 0
    FROM_DEVICE = 1 << 1


class JobFlag(IntFlag):
    PC = 1 << 0
    NONBLOCK = 1 << 1
    PINGPONG = 1 << 2
    FENCE_IN = 1 << 3
    FENCE_OUT = 1 << 4


class Action(IntEnum):
    GET_HW_VERSION = 0
    GET_DRV_VERSION = 1
    GET_FREQ = 2
    SET_FREQ = 3
    GET_VOLT = 4
    SET_VOLT = 5
    ACT_RESET = 6
    GET_BW_PRIORITY = 7
    SET_BW_PRIORITY = 8
    GET_BW_EXPECT = 9
    SET_BW_EXPECT = 10
    GET_BW_TW = 11
    SET_BW_TW = 12
    ACT_CLR_TOTAL_RW_AMOUNT = 13
    GET_DT_WR_AMOUNT = 14
    GET_DT_RD_AMOUNT = 15
    GET_WT_RD_AMOUNT = 16
    GET_TOTAL_RW_AMOUNT = 17
    GET_IOMMU_EN = 18
    SET_PROC_NICE = 19
    POWER_ON = 20
    POWER_OFF = 21
    GET_TOTAL_SRAM_SIZE = 22
    GET_FREE_SRAM_SIZE = 23
    GET_IOMMU_DOMAIN_ID = 24
    SET_IOMMU_DOMAIN_ID = 25


RK3588_HW_VERSION = 0x46495245
RK3576_HW_VERSION = 0x46495247
RK356X_HW_VERSION = 0

INT_DPU = 0x300
"""The interrupts of the DPU's two register groups."""
INT_PPU = 0xC00
INT_ALL = 0x1FFFF


# rocket


class RocketCreateBo(Structure):
    _fields_ = _fields(size=u32, handle=u32, dma_address=u64, offset=u64)


class RocketPrepBo(Structure):
    """`timeout_ns` is a deadline on CLOCK_MONOTONIC."""

    _fields_ = _fields(handle=u32, reserved=u32, timeout_ns=s64)


class RocketFiniBo(Structure):
    _fields_ = _fields(handle=u32, reserved=u32)


class RocketTask(Structure):
    _fields_ = _fields(regcmd=u32, regcmd_count=u32)


class RocketJob(Structure):
    _fields_ = _fields(
        tasks=u64,
        in_bo_handles=u64,
        out_bo_handles=u64,
        task_count=u32,
        task_struct_size=u32,
        in_bo_handle_count=u32,
        out_bo_handle_count=u32,
    )


class RocketJobExtended(Structure):
    """The job of the patched module. The stock one strides over the added fields."""

    _fields_ = (*RocketJob._fields_, *_fields(flags=u32, reserved=u32))


class RocketSubmit(Structure):
    _fields_ = _fields(jobs=u64, job_count=u32, job_struct_size=u32, reserved=u64)


ROCKET_CREATE_BO = request(WRITE | READ, DRM_COMMAND_BASE, RocketCreateBo)
ROCKET_SUBMIT = request(WRITE, DRM_COMMAND_BASE + 1, RocketSubmit)
ROCKET_PREP_BO = request(WRITE, DRM_COMMAND_BASE + 2, RocketPrepBo)
ROCKET_FINI_BO = request(WRITE, DRM_COMMAND_BASE + 3, RocketFiniBo)


class RocketJobFlag(IntFlag):
    """Known to the patched module only, from its interface 1.1, 1.2 and 1.3 in turn."""

    BATCHED = 1 << 0
    NO_DPU_DONE = 1 << 1
    PPU_DONE = 1 << 2


ROCKET_JOB_TIMEOUT_MS = 500

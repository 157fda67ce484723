import ctypes
import json

import pytest
from support.shared import SHARED, needs_shared

from pumice.driver import abi

# Each struct's name in the kernel's header, and its size there.
STRUCTS = {
    abi.DrmVersion: ("drm_version", 64),
    abi.DrmGemClose: ("drm_gem_close", 8),
    abi.DrmGemFlink: ("drm_gem_flink", 8),
    abi.DrmPrimeHandle: ("drm_prime_handle", 12),
    abi.RknpuAction: ("rknpu_action", 8),
    abi.RknpuTask: ("rknpu_task", 40),
    abi.RknpuSubcoreTask: ("rknpu_subcore_task", 8),
    abi.RknpuSubmit: ("rknpu_submit", 104),
    abi.RknpuMemCreate: ("rknpu_mem_create", 48),
    abi.RknpuMemCreateOld: ("old rknpu_mem_create", 40),
    abi.RknpuMemMap: ("rknpu_mem_map", 16),
    abi.RknpuMemDestroy: ("rknpu_mem_destroy", 16),
    abi.RknpuMemSync: ("rknpu_mem_sync", 32),
    abi.RocketCreateBo: ("drm_rocket_create_bo", 24),
    abi.RocketPrepBo: ("drm_rocket_prep_bo", 16),
    abi.RocketFiniBo: ("drm_rocket_fini_bo", 8),
    abi.RocketTask: ("drm_rocket_task", 8),
    abi.RocketJob: ("drm_rocket_job", 40),
    abi.RocketJobExtended: ("patched drm_rocket_job", 48),
    abi.RocketSubmit: ("drm_rocket_submit", 24),
}
TYPES = {
    "u32": ctypes.c_uint32,
    "s32": ctypes.c_int32,
    "u64": ctypes.c_uint64,
    "s64": ctypes.c_int64,
    "ptr": ctypes.c_uint64,
    "rknpu_subcore_task": abi.RknpuSubcoreTask * 5,
}


@pytest.fixture(scope="module")
def headers():
    return json.loads((SHARED / "hardware/abi.json").read_text())


def old(headers):
    return headers["rknpu"]["versions"]["legacy"]["differs_from_0.9.8"]


def declared_fields(headers):
    parts = [headers[part]["structs"] for part in ("common", "rknpu", "rocket")]
    fields = {name: struct["fields"] for part in parts for name, struct in part.items()}
    added = headers["rocket"]["out_of_tree"]["drm_rocket_job_extended"]["appended_fields"]
    fields["patched drm_rocket_job"] = fields["drm_rocket_job"] + added
    fields["old rknpu_mem_create"] = old(headers)["structs"]["rknpu_mem_create"]["fields"]
    return fields


def test_every_struct_has_the_kernels_size():
    assert {
        kind for kind in ctypes.Structure.__subclasses__() if kind.__module__ == abi.__name__
    } == set(STRUCTS)
    for struct, (name, size) in STRUCTS.items():
        assert ctypes.sizeof(struct) == size, name


def test_requests_are_those_that_strace_shows():
    assert abi.DRM_VERSION == 0xC0406400
    assert abi.DRM_GEM_FLINK == 0xC008640A
    assert abi.RKNPU_SUBMIT == 0xC0686441
    assert abi.ROCKET_SUBMIT == 0x40186441
    assert (abi.number_of(abi.RKNPU_SUBMIT), abi.size_of(abi.RKNPU_SUBMIT)) == (0x41, 104)


@needs_shared
@pytest.mark.parametrize("struct", [each for each in STRUCTS if each is not abi.DrmGemFlink])
def test_fields_match_the_compiled_headers(headers, struct):
    fields = declared_fields(headers)[STRUCTS[struct][0]]
    ours = [(name, getattr(struct, name).offset, kind) for name, kind in struct._fields_]
    assert ours == [(field["name"], field["offset"], TYPES[field["type"]]) for field in fields]


@needs_shared
def test_requests_match_the_compiled_headers(headers):
    compared = 0
    for part, prefix in (("common", "DRM_"), ("rknpu", ""), ("rocket", "")):
        for name, ioctl in headers[part]["ioctls"].items():
            if name.startswith("DRM_IOCTL_"):
                assert getattr(abi, name.replace("DRM_IOCTL_", prefix)) == ioctl["request"], name
                compared += 1
    assert compared == 14
    assert (
        old(headers)["ioctls"]["DRM_IOCTL_RKNPU_MEM_CREATE"]["request"] == abi.RKNPU_MEM_CREATE_OLD
    )


@needs_shared
def test_constants_match_the_compiled_headers(headers):
    rknpu, rocket = headers["rknpu"]["constants"], headers["rocket"]["out_of_tree"]["constants"]
    for members, prefix, declared in (
        (abi.MemFlag, "RKNPU_MEM_", rknpu["mem_flags"]),
        (abi.SyncFlag, "RKNPU_MEM_SYNC_", rknpu["sync_flags"]),
        (abi.JobFlag, "RKNPU_JOB_", rknpu["job_flags"]),
        (abi.Action, "RKNPU_", rknpu["actions"]),
        (abi.RocketJobFlag, "DRM_ROCKET_JOB_", rocket["job_flags"]),
    ):
        for member in members:
            assert declared[prefix + member.name] == member
    versions = headers["rknpu"]["identity"]["GET_HW_VERSION"]
    assert versions["rk3588"] == abi.RK3588_HW_VERSION
    assert versions["rk3576"] == abi.RK3576_HW_VERSION
    assert rknpu["misc"]["RKNPU_INT_CLEAR"] == abi.INT_ALL

"""A model that can't fit in memory is refused before any of it is loaded."""

import pytest
from support.models import VOCABULARY, edit_tensors

import pumice
from pumice.driver.linux import LinuxSystem
from pumice.llm import footprint, load
from pumice.llm.folder import open_folder
from pumice.llm.model import engine_of
from pumice.runtime.memory import available_memory

MEMINFO = {"/proc/meminfo": "MemTotal: 8000 kB\nMemFree: 1 kB\nMemAvailable:    4000 kB\n"}
V2, V1 = "/sys/fs/cgroup/", "/sys/fs/cgroup/memory/"


class Files:
    def __init__(self, files):
        self.files = files

    def read(self, path):
        if path not in self.files:
            raise FileNotFoundError(path)
        return self.files[path].encode()


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, (4096000, "machine")),
        ({"/proc/meminfo": ""}, None),
        (
            {
                "/proc/self/cgroup": "0::/a/b\n",
                V2 + "a/b/memory.max": "max\n",
                V2 + "a/b/memory.current": "1\n",
                V2 + "a/memory.max": "1000\n",
                V2 + "a/memory.current": "900\n",
                V2 + "a/memory.stat": "file 700\ninactive_file 200\nactive_file 30\n",
            },
            (330, "container"),
        ),
        (
            {  # Docker mounts the container's own group at the root.
                "/proc/self/cgroup": "5:cpu:/x\n4:memory:/docker/abc\n0::/\n",
                V1 + "memory.limit_in_bytes": "1000\n",
                V1 + "memory.usage_in_bytes": "900\n",
                V1 + "memory.stat": "inactive_file 5\ntotal_inactive_file 50\n",
            },
            (150, "container"),
        ),
    ],
)
def test_available_memory(files, expected):
    assert available_memory(Files(MEMINFO | files)) == expected


def test_swap_counts_only_for_memory_that_can_go_there():
    system = Files({"/proc/meminfo": "MemAvailable: 1 kB\nSwapFree: 2 kB\n"})
    assert [available_memory(system, swap)[0] for swap in (False, True)] == [1024, 3072]


def test_this_machine_has_some():
    assert available_memory(LinuxSystem())[0] > 0


def test_a_daemon_decides_for_itself(tiny, strict_daemon, monkeypatch):
    monkeypatch.setattr(footprint, "available_memory", lambda *_: (0, "machine"))
    with strict_daemon("emulator").open() as npu:
        assert load(tiny, device=npu).weight_bytes
    with pytest.raises(pumice.OutOfMemoryError, match="Stop other programs"):
        load(tiny, device="cpu")


def test_the_refusal_has_both_sizes_and_the_cure(tiny, monkeypatch):
    small, large = (footprint.needed_memory(open_folder(tiny), quant) for quant in ("w8a8", "f16"))

    def attempt(available, quant, strict=False):
        monkeypatch.setattr(footprint, "available_memory", lambda *_: (available, "container"))
        with pumice.open("emulator", strict=strict) as npu:
            before = npu.stats.bytes_allocated
            try:
                return load(tiny, quant, npu).weight_bytes
            except pumice.OutOfMemoryError as error:
                assert npu.stats.bytes_allocated == before
                return str(error)

    assert "needs 67 MB of memory as f16, but this container has 30 MB" in attempt(3e7, "f16")
    assert "smaller model" in attempt(3e7, "f16")
    assert "As w4a8 (--quant) it would fit" in attempt(small - 1, "f16")
    assert "As w8a8 (--quant) it would fit" in attempt(large - 1, "f16")
    assert "without strict" in attempt(large, "f16", strict=True)
    held = attempt(large, "f16") - attempt(small, "w8a8")
    assert held == pytest.approx(large - small, rel=0.3)


def test_the_embedding_counts_as_it_is_stored(folder):
    wide = footprint.needed_memory(open_folder(folder), "w8a8")
    edit_tensors(folder, lambda tensors: tensors.update({k: v.half() for k, v in tensors.items()}))
    held = engine_of(load(folder, device="cpu")).runner.network.embedding.table.nbytes
    assert (
        wide - footprint.needed_memory(open_folder(folder), "w8a8") == held == VOCABULARY * 64 * 2
    )

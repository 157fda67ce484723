"""The real Port, with an ordinary file in the place of a device node."""

import ctypes
import errno
import os
import subprocess
import sys
import termios
from pathlib import Path

import pytest
from support.cli import environment
from support.processes import open_files

from pumice.driver import abi
from pumice.driver.linux import LinuxSystem

PAGE = os.sysconf("SC_PAGESIZE")


class Count(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_int),)


@pytest.fixture
def node(tmp_path):
    path = tmp_path / "node"
    path.write_bytes(b"a" * PAGE + b"b" * PAGE)
    return path


def mappings_of(path):
    return Path("/proc/self/maps").read_text().count(str(path))


def test_ioctls_reach_the_kernel_and_bring_back_its_errno(node):
    port = LinuxSystem().open(str(node))
    port.ioctl(termios.FIONREAD, count := Count())
    assert count.bytes == 2 * PAGE
    with pytest.raises(OSError) as caught:
        port.ioctl(abi.DRM_VERSION, abi.DrmVersion())
    assert caught.value.errno == errno.ENOTTY
    port.close()
    with node.open(), pytest.raises(OSError) as caught:  # this file takes the same descriptor
        port.ioctl(termios.FIONREAD, count)
    assert caught.value.errno == errno.EBADF


def test_mappings_are_shared_and_hold_no_descriptor(node):
    port = LinuxSystem().open(str(node))
    mappings = [port.mmap(PAGE, PAGE) for _ in range(2000)]
    assert len(open_files(node)) == 1
    mappings[0][0] = ord("c")
    assert mappings[-1][:2].tobytes() == node.read_bytes()[PAGE : PAGE + 2] == b"cb"
    with pytest.raises(OSError):
        port.mmap(1, PAGE)
    port.close()
    assert mappings_of(node) == 0


def test_a_view_outlives_its_mapping(node):
    port = LinuxSystem().open(str(node))
    mapping = port.mmap(0, PAGE)
    view = mapping[16:].view("u4")
    assert mappings_of(node) == 1
    port.munmap(mapping)
    del mapping
    view[:] = 7
    assert mappings_of(node) == 0 and node.read_bytes()[:PAGE] == b"a" * PAGE
    port.close()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_cannot_write_its_parents_buffers(node):
    port = LinuxSystem().open(str(node))
    mapping = port.mmap(0, PAGE)
    if not (child := os.fork()):
        mapping[:] = 0
        os._exit(mappings_of(node))
    assert os.waitpid(child, 0)[1] == 0 and mapping[0] == ord("a")
    port.close()


HEAP_IN_A_HOLE = """
import ctypes, mmap, os, sys

def grow_heap():
    linux._map(address, mmap.PAGESIZE, linux._ZEROS | linux._MAP_FIXED, -1, 0)
    ctypes.c_int.from_address(address).value = 7

os.register_at_fork(after_in_child=grow_heap)  # which runs before pumice's own
from pumice.driver import linux

port = linux.LinuxPort(sys.argv[1])
address = port.mmap(0, mmap.PAGESIZE).ctypes.data
if not os.fork():
    print(ctypes.c_int.from_address(address).value)
"""


def test_a_forked_child_keeps_memory_that_lands_where_its_parents_buffers_were(node):
    command = [sys.executable, "-c", HEAP_IN_A_HOLE, str(node)]
    assert subprocess.check_output(command, env=environment(), text=True) == "7\n"


def test_reading_stops_where_a_log_would_block(tmp_path):
    log = tmp_path / "kmsg"
    os.mkfifo(log)
    with open(log, "r+b", buffering=0) as writer:
        writer.write(b"one line\n")
        assert LinuxSystem().read(str(log)) == b"one line\n"
    assert LinuxSystem().glob(f"{tmp_path}/k*") == [str(log)]

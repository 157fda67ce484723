"""What stands behind the served nodes: an emulated machine, or the board's own NPU."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from pumice.driver import abi, discovery
from pumice.driver.linux import LinuxPort, LinuxSystem
from pumice.driver.port import Port
from pumice.emulator.drm import File
from pumice.emulator.machine import Machine

# What describes the host's own CPUs and memory stays as it is.
_EMULATED_TREES = (
    "/dev/accel",
    "/dev/dri",
    "/dev/rknpu",
    "/proc/device-tree",
    "/sys/bus/platform/devices",
    "/sys/bus/platform/drivers/rocket",
    "/sys/class/accel",
    "/sys/class/devfreq",
    "/sys/class/drm",
    "/sys/module/rocket",
)


class Mapping(NamedTuple):
    """What the caller maps in a buffer's place."""

    descriptor: int
    offset: int
    survives_fork: bool = True


class Backend(ABC):
    driver: str
    """rknpu or rocket."""
    nodes: dict[str, str]
    """The name of the driver behind each path."""
    files: dict[str, bytes]
    trees: list[str]
    """The paths at and below which a program sees only `nodes` and `files`."""

    @abstractmethod
    def open(self, path: str) -> Port: ...

    @abstractmethod
    def share(self, port: Port, offset: int, size: int) -> Mapping:
        """Raises `OSError` as mmap would. The descriptor stays the Port's."""

    def passes(self, request: int) -> bool:
        """Whether a request may be made from this process on the caller's behalf."""
        return True


class Emulated(Backend):
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self.driver = machine.nodes[machine.npu_node]
        self.nodes = machine.nodes
        self.files = machine.files
        numbered = {path.partition("/device/")[0] for path in self.files if "/dev/char/" in path}
        self.trees = [*_EMULATED_TREES, *sorted(numbered)]

    def open(self, path: str) -> Port:
        return self._machine.open(path)

    def share(self, port: Port, offset: int, size: int) -> Mapping:
        assert isinstance(port, File)
        with port.kernel.lock:
            descriptor = port.buffer_at(offset, size).pages.descriptor
        return Mapping(descriptor, 0, survives_fork=self.driver != "rknpu")


class Board(Backend):
    """The NPU's nodes only. Raises `DeviceError` unless it runs under `driver`."""

    def __init__(self, driver: str) -> None:
        self.driver = driver
        self.nodes = {discovery.find_node(LinuxSystem(), driver).path: driver}
        while node := discovery.survey(LinuxSystem(), self.nodes).node:
            self.nodes[node.path] = node.driver
        self.files = {}
        self.trees = list(self.nodes)

    def open(self, path: str) -> Port:
        return LinuxPort(path)

    def share(self, port: Port, offset: int, size: int) -> Mapping:
        return Mapping(port.entry.context, offset)

    def passes(self, request: int) -> bool:
        """The DRM core's other requests hold pointers and descriptors that nobody translates."""
        number = abi.number_of(request)
        common = map(abi.number_of, (abi.DRM_VERSION, abi.DRM_GEM_CLOSE, abi.DRM_GEM_FLINK))
        return number in common or abi.DRM_COMMAND_BASE <= number <= abi.DRM_COMMAND_BASE + 5

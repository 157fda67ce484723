"""Emulated machines dressed up as the places where pumice gets installed."""

from pumice.emulator.machine import Machine

COMPATIBLE = "/proc/device-tree/compatible"


def container(driver):
    """It has the NPU's node and no system file."""
    machine = Machine(driver)
    node = "/dev/dri/renderD129" if driver == "rknpu" else machine.npu_node
    machine.nodes, machine.files = {node: machine.nodes[node]}, {}
    return machine


def personal_computer():
    machine = Machine()
    machine.nodes = {"/dev/dri/renderD128": "i915"}
    machine.files = {
        "/proc/cpuinfo": b"vendor_id\t: GenuineIntel\n",
        "/sys/class/drm/renderD128/device/uevent": b"DRIVER=i915\n",
    }
    return machine

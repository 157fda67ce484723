"""What a user must do to open a device node that refuses them."""

import errno
import stat

from pumice.driver.port import Ownership, System

_READ_WRITE = stat.S_IRGRP | stat.S_IWGRP
_ROOT = 0


def cure(system: System, path: str, error: OSError) -> str:
    """The commands that make a node open, given the error with which it didn't."""
    if error.errno == errno.EPERM:
        return f"start the container with `--device {path}`"
    if error.errno != errno.EACCES:
        return "see `sudo dmesg` for the driver's reason"
    try:
        return _cure_for(path, system.ownership(path))
    except OSError:
        return f"let this user into its folder, whose owner `namei -l {path}` shows"


def _cure_for(path: str, node: Ownership) -> str:
    if node.gid == _ROOT or node.mode & _READ_WRITE != _READ_WRITE:
        return (
            f"no group of users may open it, so on the host run `echo '{_udev_rule(path)}' | sudo "
            "tee /etc/udev/rules.d/60-pumice.rules && sudo udevadm control --reload && "
            "sudo udevadm trigger && sudo usermod -aG render $USER`, and log in again"
        )
    in_container = f"start a container with `--group-add {node.gid}`"
    if node.group is None:
        return in_container
    return f"run `sudo usermod -aG {node.group} $USER` and log in again; {in_container}"


def _udev_rule(path: str) -> str:
    """A line of packaging/60-pumice.rules."""
    nodes = 'SUBSYSTEM=="accel"' if "/accel/" in path else 'SUBSYSTEM=="drm", DRIVERS=="RKNPU"'
    return f'{nodes}, GROUP="render", MODE="0660"'

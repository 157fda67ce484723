import os
import re
from pathlib import Path

import pytest

from pumice.board.doctor import examine
from pumice.driver.discovery import open_driver
from pumice.driver.linux import LinuxSystem
from pumice.driver.port import Ownership
from pumice.emulator.machine import Machine
from pumice.errors import DeviceError

RULES = Path(__file__).parents[2] / "packaging/60-pumice.rules"


def cure_for(driver, owner):
    machine = Machine(driver)
    machine.denied = set(machine.nodes)
    machine.owners = dict.fromkeys(machine.nodes, owner) if owner else {}
    with pytest.raises(DeviceError, match="Permission denied") as caught:
        open_driver(machine)
    cure = str(caught.value).partition("): ")[2]
    assert [found.cure for found in examine(machine) if found.status == "error"] == [cure]
    return cure


def test_the_cure_names_the_nodes_own_group(name):
    cure = cure_for(name, Ownership(44, "video", 0o660))
    assert "usermod -aG video" in cure and "--group-add 44" in cure and "render" not in cure


def test_a_group_without_a_name_is_given_by_number(name):
    assert cure_for(name, Ownership(993, None, 0o660)) == "start a container with `--group-add 993`"


@pytest.mark.parametrize("owner", [(0, "root", 0o600), (0, "root", 0o660), (105, "render", 0o640)])
def test_a_node_that_no_group_may_open_needs_the_packaged_udev_rule(name, owner):
    cure = cure_for(name, Ownership(*owner))
    rule = re.search(r"echo '(.*)' \|", cure)[1]
    assert rule in RULES.read_text().splitlines() and ("accel" in rule) == (name == "rocket")
    assert "udevadm trigger" in cure and "-aG root" not in cure


def test_a_node_in_a_barred_folder_has_no_known_owner(name):
    assert "namei -l /dev/" in cure_for(name, None)


def test_a_real_nodes_group_and_mode_are_read(tmp_path, monkeypatch):
    (node := tmp_path / "node").touch()
    node.chmod(0o640)
    assert LinuxSystem().ownership(str(node))[::2] == (os.getegid(), 0o640)
    assert LinuxSystem().ownership("/").group == "root"
    monkeypatch.setattr("grp.getgrgid", {}.__getitem__)
    assert LinuxSystem().ownership(str(node)).group is None

"""Commands on a machine whose first CPU seems little. The shim supplies the files that say so."""

import os
import subprocess
import sys

import pytest
from support.cli import environment

from pumice.host.library import installed_file

CPUS = sorted(os.sched_getaffinity(0))

PROGRAM = """
import importlib, os, sys
from pumice.cli import main

def show():
    print(sorted(os.sched_getaffinity(0)))

def command():
    show()

os.cpu_count = lambda: int(sys.argv[1])
for name in sys.argv[2:]:
    importlib.import_module(f"pumice.cli.{name}").command = command
    main([name])
show()
"""

pytestmark = pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs")


def cores_of(commands, folder, machine_size):
    """The cores on which each command runs, and then those of the process afterwards."""
    files = [folder / f"pumice-root/sys/devices/system/cpu/cpu{cpu}/cpu_capacity" for cpu in CPUS]
    for file in files:
        file.parent.mkdir(parents=True)
        file.write_text("414" if file is files[0] else "1024")
    variables = environment()
    preloads = [variables.get("LD_PRELOAD", ""), str(installed_file("libpumice_shim.so"))]
    variables |= {"PUMICE_SHIM": " ".join(map(str, files)), "LD_PRELOAD": " ".join(preloads)}
    command = [sys.executable, "-c", PROGRAM, str(machine_size), *commands]
    return subprocess.check_output(command, env=variables, text=True).splitlines()


def test_commands_that_compute_keep_to_the_big_cores(tmp_path):
    computing = ["generate", "chat", "serve", "verify", "finetune", "daemon", "bench"]
    expected = [str(CPUS[1:])] * len(computing) + [str(CPUS)] * 2
    assert cores_of([*computing, "run"], tmp_path, len(CPUS)) == expected


def test_a_users_own_choice_of_cores_stands(tmp_path):
    assert cores_of(["generate"], tmp_path, len(CPUS) + 1) == [str(CPUS)] * 2

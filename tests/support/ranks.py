"""Runs processes on this machine's loopback interface, one for each "board"."""

import socket
import subprocess
import sys

from support.cli import environment


def run_ranks(commands, timeout=300, by_torchrun=True):
    """torchrun imports PyTorch once more for each rank. Without it, this sets its variables."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={len(commands)}"]
    torchrun += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    env = environment(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    team = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(len(commands))}

    def start(rank, command):
        if by_torchrun:
            return subprocess.Popen([*torchrun, f"--node-rank={rank}", *command], env=env)
        return subprocess.Popen([sys.executable, *command], env=env | team | {"RANK": str(rank)})

    boards = [start(rank, map(str, command)) for rank, command in enumerate(commands)]
    try:
        assert [board.wait(timeout) for board in boards] == [0] * len(boards)
    finally:
        for board in boards:
            board.terminate()

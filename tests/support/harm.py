"""Harms files and their writers, in a process of its own: `python -m support.harm TASK ...`."""

import fcntl
import hashlib
import importlib
import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np

import pumice
from pumice import cli
from pumice.errors import PumiceError
from pumice.isa.trace_reader import load_trace
from support.cli import environment

HEADROOM = 256 << 20


def run(task, *arguments, **variables):
    """The result of one of this module's tasks."""
    done = subprocess.run(
        [sys.executable, "-m", "support.harm", task, *map(str, arguments)],
        cwd=Path(__file__).parents[1],
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def damaged(content, rng):
    """Flips, cuts, drops or repeats bytes, most often near the ends, where the structure is."""
    size, content = len(content), bytearray(content)
    at = rng.choice([rng.randrange(size), *(rng.randrange(min(size, n)) for n in (64, 4096))])
    at = size - 1 - at if rng.random() < 0.3 else at
    span = slice(at, at + rng.choice([1, 4, 64]))
    match rng.randrange(7):
        case 0 | 1:
            content[at] ^= 1 << rng.randrange(8)
        case 2:
            content[at] = rng.choice(b"0123456789")
        case 3:
            content[span] = bytes([rng.choice([0, 255])]) * len(content[span])
        case 4:
            del content[at:]
        case 5:
            del content[span]
        case 6:
            content[span] *= 2
    return bytes(content)


def _weights(path, cpu):
    tiles = {name: weight._tiles() for name, weight in pumice.load_weights(path, cpu).items()}
    return {name: vars(each) for name, each in tiles.items()}


def _model(path, cpu):
    model = pumice.llm.load(path, device=cpu)
    ids = model.encode_chat([{"role": "user", "content": "the island"}])
    return ids, model.logits(ids)


def _trace(path, cpu):
    trace = load_trace(path)
    return trace.regions, trace.about, [*map(vars, [*trace.submits, *trace.checks])]


def damage(kind, source, scratch, count):
    """Counts outcomes under a cap on memory. Any error but a one-line `PumiceError` escapes."""
    read = {"weights": _weights, "model": _model, "trace": _trace}[kind]
    content, path = Path(source).read_bytes(), Path(scratch) / "damaged"
    outcomes, rng = Counter(), random.Random(kind)
    with pumice.open("cpu") as cpu:
        expected = read(source, cpu)
        cap = int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGESIZE")
        resource.setrlimit(resource.RLIMIT_AS, (cap + HEADROOM, cap + HEADROOM))
        try:
            np.empty(2 * HEADROOM, np.uint8)
        except MemoryError:
            outcomes["capped"] = 1
        for changed in [content, *(damaged(content, rng) for _ in range(int(count)))]:
            path.unlink(missing_ok=True)
            path.write_bytes(changed)
            try:
                result = read(path, cpu)
            except PumiceError as error:
                assert str(path) in str(error) and "\n" not in str(error), error
                outcomes["refused"] += 1
            else:
                np.testing.assert_equal(result, expected)
                outcomes["whole" if changed == content else "harmless"] += 1
    return outcomes


def _die_at(point):
    """SIGKILLs this process at its `point`th call that can change a file; a write is half done."""
    calls = 0

    def arm(module, name):
        real = getattr(module, name)

        def call(*arguments, **options):
            nonlocal calls
            calls += 1
            if calls == point:
                if name == "pwrite":
                    real(arguments[0], arguments[1][: len(arguments[1]) // 2], arguments[2])
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*arguments, **options)

        setattr(module, name, call)

    for name in ("open", "pwrite", "fchmod", "fsync", "link", "replace", "unlink", "close"):
        arm(os, name)
    arm(fcntl, "flock")


def kill(watched, old, *words):
    """Runs a command until it outlives each point. Gives what the folder held after each run.

    Before a run, the folder gets the files of `old`, and keeps only its leftovers otherwise.
    """
    for module in (
        "pumice.llm.packer",
        "pumice.llm.model",
        "huggingface_hub.constants",
        "numpy.random",
    ):
        importlib.import_module(module)  # once, for all the children
    cli.main([words[0], "--help"])
    cli.main(["cache", "--json"])
    states = []
    while not states or states[-1]["killed"]:
        for path in Path(watched).glob("[!.]*"):
            path.unlink()
        shutil.copytree(old, watched, dirs_exist_ok=True)
        if not (child := os.fork()):
            try:
                _die_at(len(states) + 1)
                os._exit(cli.main(words))
            finally:
                os._exit(70)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL), status
        files = {
            p.name: hashlib.sha256(p.read_bytes()).hexdigest() for p in Path(watched).iterdir()
        }
        drafts = [files.pop(name) for name in list(files) if name.endswith(".draft")]
        states.append({"killed": status != 0, "files": files, "drafts": len(drafts)})
    return states


if __name__ == "__main__":
    print(json.dumps({"damage": damage, "kill": kill}[sys.argv[1]](*sys.argv[2:])))

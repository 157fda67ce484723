"""Measures how soon `pumice generate` prints its first token: first, cached, and from a pack.

    python benchmarks/start.py [--model MODEL] [--device NAME] [--runs N] [--cold]

Each start is a whole process, timed from its launch to the first byte on stdout, and the kinds take
turns. Python's bytecode is compiled already, as it is after an installation. The model's files are
in the page cache, unless `--cold` drops them from it before each start, as a reboot does.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from huggingface_hub import constants

from pumice.store.hub import find_folder

PUMICE = [sys.executable, "-m", "pumice"]
PROMPT = "What is the capital of France?"


def drop_pages(folders):
    for path in (path for folder in folders for path in folder.rglob("*") if path.is_file()):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def start(model, options, environment):
    """The seconds to the first token, the CPU seconds and peak MB of all, and the answer."""
    command = [*PUMICE, "generate", model, PROMPT, "-n", "1", "--temperature", "0"]
    command += ["--device", options.device, "--quant", options.quant]
    began = time.perf_counter()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, **pipes) as process:
        text = process.stdout.read(1)
        seconds = time.perf_counter() - began
        text, errors = text + process.stdout.read(), process.stderr.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
    if status or not text:
        sys.exit(errors)
    figures = (seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
    return figures, text, "from the cache" in errors


def measure(options, scratch):
    environment = os.environ | {
        "HF_HUB_CACHE": constants.HF_HUB_CACHE,
        "XDG_CACHE_HOME": str(scratch / "data" / "cache"),
        "PYTHONPYCACHEPREFIX": str(scratch / "bytecode"),
        "PYTHONDONTWRITEBYTECODE": "",
        "PUMICE_CACHE_GB": "",
    }
    (scratch / "data").mkdir()
    pack = str(scratch / "data" / "model.pumice")
    packing = [*PUMICE, "pack", options.model, "-o", pack, "--quant", options.quant]
    subprocess.run(packing, env=environment, check=True)
    kinds = {
        "cache off": (options.model, environment | {"PUMICE_CACHE_GB": "0"}),
        "first": (options.model, environment),
        "cached": (options.model, environment),
        "pack": (pack, environment),
    }
    _, expected, _ = start(pack, options, environment)
    start(options.model, options, environment)
    results = defaultdict(list)
    for _ in range(options.runs):
        shutil.rmtree(environment["XDG_CACHE_HOME"])
        for kind, (model, variables) in kinds.items():
            if options.cold:
                drop_pages([find_folder(options.model), scratch / "data"])
            figures, text, cached = start(model, options, variables)
            assert (text, cached) == (expected, kind == "cached"), kind
            results[kind].append(figures)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--quant", default="w8a8")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--cold", action="store_true")
    options = parser.parse_args()
    # /tmp may be in memory, and the cache is not.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        results = measure(options, Path(scratch))
    print(f"Measured medians of {options.runs}: first token (range), CPU time and peak memory")
    medians = {}
    for kind, runs in results.items():
        seconds, cpu, peak = (sorted(column) for column in zip(*runs, strict=True))
        medians[kind] = statistics.median(seconds)
        print(
            f"{kind:<10} {medians[kind]:.2f} s ({seconds[0]:.2f}-{seconds[-1]:.2f})"
            f"  {statistics.median(cpu):.2f} s  {statistics.median(peak):.0f} MB"
        )
    ratio = medians["first"] / medians["cached"]
    print(f"A cached start is {ratio:.2f} times as quick as the first (target: 2, within 1.5 s)")


if __name__ == "__main__":
    main()

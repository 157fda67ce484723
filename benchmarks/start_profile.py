"""Measures where a cached start spends the time until its first token.

    python benchmarks/start_profile.py [--model MODEL] [--runs N]

Each run is a new process, which does what `pumice generate` does and notes the time as it enters
and leaves each part. The first run fills the cache, and isn't counted.
"""

import argparse
import contextlib
import io
import json
import statistics
import subprocess
import sys
import time
from collections import Counter

PROMPT = "What is the capital of France?"


class Stopwatch:
    """Charges the main thread's time to the innermost part that is running."""

    def __init__(self, launched):
        self.seconds, self._parts, self._last = Counter(), ["Python and imports"], launched

    def lap(self):
        now = time.monotonic()
        self.seconds[self._parts[-1]] += now - self._last
        self._last = now

    def rename(self, part):
        self.lap()
        self._parts[0] = part

    def watch(self, owner, name, part, inside=None):
        function = getattr(owner, name)

        def watched(*arguments, **options):
            if inside not in (None, self._parts[-1]):
                return function(*arguments, **options)
            self.lap()
            self._parts.append(part)
            try:
                return function(*arguments, **options)
            finally:
                self.lap()
                self._parts.pop()

        setattr(owner, name, watched)


def one_start(model, launched):
    from pumice.cli import generate, main

    watch = Stopwatch(launched)
    with generate._collecting_rarely():
        from pumice.host.call import Call
        from pumice.llm import Model
        from pumice.llm.engine.runner import Runner
        from pumice.runtime.device import Device
        from pumice.runtime.traced import Traced

    running = "The emulator's Python, and CPU steps"
    watch.rename("Typer, opening the device, and the rest")
    watch.watch(Model, "__init__", "Weights and tokenizer")
    watch.watch(Runner, "run", running)
    watch.watch(Traced, "__init__", "Compiling the prompt's program")
    watch.watch(Call, "run", "The emulated NPU's arithmetic", inside=running)
    watch.watch(Device, "close", "After the token")
    with contextlib.redirect_stdout(io.StringIO()):
        assert main(["generate", model, PROMPT, "-n", "1", "--device", "emulator"]) == 0
    del watch.seconds["After the token"]
    print(json.dumps(watch.seconds))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--runs", type=int, default=9)
    parser.add_argument("--launched", type=float, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.launched:
        return one_start(options.model, options.launched)
    command, runs = [sys.executable, __file__, "--model", options.model, "--launched"], []
    for _ in range(options.runs + 1):
        child = subprocess.run([*command, str(time.monotonic())], capture_output=True, text=True)
        if child.returncode:
            sys.exit(child.stderr)
        runs.append(json.loads(child.stdout))
    print(f"Measured medians of {options.runs}")
    for part in runs[-1]:
        print(f"{statistics.median(run[part] for run in runs[1:]):.2f} s  {part}")


if __name__ == "__main__":
    main()

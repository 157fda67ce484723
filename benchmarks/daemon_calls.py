"""Measures what the daemon adds to a small call, and how long one waits beside a busy client.

    python benchmarks/daemon_calls.py [--device NAME] [--model NAME]

It starts a daemon of its own, on a socket in a temporary folder. Calls with and without the daemon
alternate in short bursts, so that both meet the same load. It exits with 1 if the target is missed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager

import numpy as np

import pumice

TARGET_US = 200
A, B = np.ones((4, 128), np.int8), np.ones((128, 128), np.int8)

PREFILLING = """
import sys, time, pumice.llm
model = pumice.llm.load(sys.argv[1], device="daemon")
prompts = [[first] * 256 for first in (5, 6)]
print(flush=True)
for turn in range(3):
    start = time.perf_counter()
    list(model.generate(prompts[turn % 2], max_new_tokens=1))
    print(time.perf_counter() - start, flush=True)
"""


@contextmanager
def running(*arguments, **pipes):
    with subprocess.Popen([sys.executable, *arguments], text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.terminate()


def microseconds(device, weight):
    start = time.perf_counter()
    result = device.matmul(A, weight)
    elapsed = time.perf_counter() - start
    assert (result == 128).all()
    return 1e6 * elapsed


def round_trip(own, shared):
    sides = [(device, device.pack(B), []) for device in (own, shared)]
    for _ in range(50):
        for device, weight, times in sides:
            times += [microseconds(device, weight) for _ in range(100)]
    without, through = (np.median(times) for *_, times in sides)
    print(f"int8 4 x 128 x 128, measured medians of 5,000 calls on {own.describe()}:")
    print(f"  {without:.0f} us in the process, {through:.0f} us through the daemon")
    print(f"  the round trip adds {through - without:.0f} us; the target is {TARGET_US}")
    return through - without


def beside_a_prefill(shared, model):
    weight = shared.pack(B)
    microseconds(shared, weight)
    with running("-c", PREFILLING, model, stdout=subprocess.PIPE) as busy:
        if not busy.stdout.readline():
            raise SystemExit(f"can't load {model}")
        os.set_blocking(busy.stdout.fileno(), False)
        for what in ("that is compiled first", "that is compiled already"):
            waits = []
            while not (seconds := busy.stdout.readline()):
                if busy.poll():
                    raise SystemExit("the prefill failed")
                waits.append(microseconds(shared, weight) / 1000)
                time.sleep(0.002)
            print(
                f"Beside a 256-token prefill {what} ({float(seconds):.2f} s), the same call takes "
                f"a median of {np.median(waits):.1f} ms and at most {max(waits):.0f} ms, measured"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="auto")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        os.environ["PUMICE_SOCKET"] = os.path.join(folder, "socket")
        command = ("-m", "pumice", "daemon", "--device", options.device)
        daemon = stack.enter_context(running(*command, stderr=subprocess.PIPE))
        if not (first := daemon.stderr.readline()).startswith("Serving"):
            raise SystemExit(first)
        own, shared = (stack.enter_context(pumice.open(x)) for x in (options.device, "daemon"))
        added = round_trip(own, shared)
        beside_a_prefill(shared, options.model)
    return int(added > TARGET_US)


if __name__ == "__main__":
    sys.exit(main())

"""Measures how long the `pumice` command takes to answer, beside a Python that does nothing.

    python benchmarks/start_up.py

Bytecode is cached, as it is after `pip install`. To see where the time goes:

    python -X importtime -m pumice --help
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

RUNS = 21
LINES = ["-c pass", "-m pumice --help", "-m pumice generate --help"]


def seconds(line: str, environment: dict[str, str]) -> float:
    start = time.perf_counter()
    command = [sys.executable, *line.split()]
    subprocess.run(command, stdout=subprocess.DEVNULL, env=environment, check=True)
    return time.perf_counter() - start


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        caching = os.environ | {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        for line in LINES:
            times = [seconds(line, caching) for _ in range(1 + RUNS)][1:]
            print(f"{statistics.median(times):.3f} s  python {line}, measured, median of {RUNS}")

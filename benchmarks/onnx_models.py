"""Times ONNX models beside ONNX Runtime, on `cpu` and the emulator, and predicts a board's time.

    python benchmarks/onnx_models.py [NAME ...] [--threads N]

The names are those of `tests/support/vision.py`, which downloads and exports each model once. The
three take turns on the same number of threads, and each figure is the median of their runs. It
fails if ResNet-18 or ViT-B/32 misses a target.
"""

import argparse
import os
import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import onnx_files, vision

from pumice.compiler.target import Target
from pumice.host import threads
from pumice.onnx import InferenceSession, measure
from pumice.onnx.read import read

TARGETS = {
    "resnet18": {"cpu ratio": 2, "emulator ratio": 4, "load, s": 5},
    "vit32": {"board, predicted ms": 25},
}
ROUNDS, RUNS = 5, 5


def median_ms(sessions, feeds):
    times = [[] for _ in sessions]
    for _ in range(ROUNDS):
        for session, own in zip(sessions, times, strict=True):
            time.sleep(0.2)  # until the last one's threads have stopped spinning
            session.run(None, feeds)
            for _ in range(RUNS):
                start = time.perf_counter()
                session.run(None, feeds)
                own.append(time.perf_counter() - start)
    return [1000 * statistics.median(own) for own in times]


def figures(name, count):
    path = vision.model_file(name)
    feeds = {"x": next(vision.crops(1, size=vision.side_of(name)))}
    start = time.perf_counter()
    emulator = InferenceSession(path, "emulator")
    emulator.run(None, feeds)
    load = time.perf_counter() - start
    _, counts = measure.counted(emulator, feeds)
    sessions = [onnx_files.peer(path, count), InferenceSession(path, "cpu"), emulator]
    theirs, on_cpu, emulated = median_ms(sessions, feeds)
    emulator.device.close()
    predicted = measure.predict(read(path), feeds, Target("rknpu"))
    return {
        "ONNX Runtime, ms": theirs,
        "cpu ratio": on_cpu / theirs,
        "emulator ratio": emulated / theirs,
        "load, s": load,
        "NPU MACs, %": 100 * counts["npu_macs"] / (counts["npu_macs"] + counts["cpu_macs"]),
        "submits": counts["submits"],
        "synced, MB": counts["bytes_synced"] / 1e6,
        "board, predicted ms": (predicted["device_us"] + predicted["host_us"]) / 1000,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=["resnet18", "mobilenetv2", "yolo", "vit32"])
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    threads.set_count(arguments.threads)
    print(
        f"On {arguments.threads} thread(s). A load includes the first run. A board has 3 cores.\n"
    )
    missed = []
    for index, name in enumerate(arguments.names):
        found = figures(name, arguments.threads)
        if not index:
            print("| Model |", " | ".join(found), "|\n|---|" + "--:|" * len(found))
        print(f"| {name} |", " | ".join(f"{x:.4g}" for x in found.values()), "|", flush=True)
        missed += [f"{name} {k}" for k, most in TARGETS.get(name, {}).items() if found[k] > most]
    if missed:
        sys.exit(f"Missed: {'; '.join(missed)}")


if __name__ == "__main__":
    main()

"""Predicts a frame of four int8 networks on one core: `python benchmarks/convolution.py`.

Each is a QDQ file that ONNX Runtime's quantiser makes, of timm's weights or of a random YOLO. So
this needs the `vision` group and the Hub. Other names from tests/support/vision.py may be given.
Submits and synced bytes are counted on the emulator.
"""

import sys
from dataclasses import replace
from pathlib import Path

import pumice
from pumice.compiler.families import FAMILIES
from pumice.onnx import InferenceSession, measure
from pumice.onnx.read import read

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import vision

TARGETS_MS = {"resnet18-qdq": 3.9, "resnet50-qdq": 9.1, "mobilenetv2-qdq": 2.5}
DEVICES = {"rknpu": "emulator", "rocket": "emulator:rocket"}


def row(name: str, driver: str, tested: bool) -> str:
    path = vision.model_file(name)
    feeds = {"x": next(vision.crops(1, size=vision.side_of(name)))}
    with pumice.open(DEVICES[driver], cores=1) as device:
        backend = device._context.backend
        passed = frozenset(FAMILIES if tested else ()) - {"linked"}
        backend.target = replace(backend.target, passed=passed)
        times = measure.predict(read(path), feeds, backend.target)
        _, counts = measure.counted(InferenceSession(path, device), feeds)
    cells = [
        name,
        f"`{driver}`, {'self-tested' if tested else 'default'}",
        TARGETS_MS.get(name, "") if driver == "rknpu" else "",
        f"{times['device_us'] / 1000:.2f}",
        f"{times['host_us'] / 1000:.2f}",
        counts["submits"],
        f"{counts['bytes_synced'] / 1e6:.1f}",
    ]
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    print("| Network | Route | Target, ms | NPU, ms | CPU, ms | Submits | MB synced |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for name in sys.argv[1:] or [*TARGETS_MS, "yolo-qdq"]:
        for driver, tested in (("rknpu", False), ("rknpu", True), ("rocket", False)):
            print(row(name, driver, tested), flush=True)


if __name__ == "__main__":
    main()

"""Measures the CPU time and peak memory of each stage of a 4-bit calibration.

    python benchmarks/calibration.py [MODEL] [--layers N] [--device NAME]

Without MODEL it takes a few random layers of Qwen3-4B's width, with that model's whole vocabulary.
It prints the peak that pumice counts beside the measured one, and then the count for all 36 layers.
"""

import argparse
import dataclasses
import json
import os
import re
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import ml_dtypes
import numpy as np

import pumice
from pumice.cli.progress import ProgressBar
from pumice.llm.calibration import Calibration
from pumice.llm.folder import open_folder
from pumice.llm.footprint import calibration_memory, weight_memory
from pumice.llm.model import Model
from pumice.llm.pack_cache import finish_writes
from pumice.models import read_config
from pumice.nn.decoder import HEAD

QWEN3_4B = {
    "model_type": "qwen3",
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": True,
}


def save_random_model(path, layers):
    (path / "config.json").write_text(json.dumps(QWEN3_4B | {"num_hidden_layers": layers}))
    shapes = {k: v for k, v in read_config(path).tensors.shapes.items() if k != HEAD}
    header, end, rng = {}, 0, np.random.default_rng(0)
    for name, shape in shapes.items():
        offsets = [end, end := end + 2 * int(np.prod(shape))]
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
    with (path / "model.safetensors").open("wb") as file:
        text = json.dumps(header).encode()
        file.write(len(text).to_bytes(8, "little") + text)
        for rows, *width in shapes.values():
            for start in range(0, rows, 1024):
                block = 0.02 * rng.standard_normal((min(1024, rows - start), *width), np.float32)
                file.write((block + (not width)).astype(ml_dtypes.bfloat16).tobytes())


def peak():
    """Since the last call."""
    kilobytes = re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]
    Path("/proc/self/clear_refs").write_text("5")
    return int(kilobytes) << 10


def report(title, began):
    print(f"{title:28} {time.process_time() - began:6.0f} CPU s {peak() / 1e6:6.0f} MB", flush=True)


@contextmanager
def stage(title):
    began = time.process_time()
    with ProgressBar(title) as progress:
        yield progress
    report(title, began)


def print_counts(title, folder):
    rounding, whole = (calibration_memory(folder, samples) / 1e6 for samples in (False, True))
    print(
        f"Counted for {title}: {rounding:.0f} MB to round, {whole:.0f} MB with samples, "
        f"and {weight_memory(folder, 'w4a8') / 1e6:.0f} MB for the packed model"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--device")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, pumice.open(options.device) as device:
        if not options.model:
            save_random_model(Path(scratch), options.layers)
        folder = open_folder(options.model or scratch)
        os.environ["XDG_CACHE_HOME"] = scratch
        print(f"Measured on {device.describe()}, from {peak() / 1e6:.0f} MB at the start")
        began = time.process_time()
        Model(folder, "w4a8", device, calibration=Calibration(stage=stage)).close()
        finish_writes()
        report("All, and the peak of loading", began)
        print_counts("this model", folder)
        if not options.model:
            Path(scratch, "config.json").write_text(json.dumps(QWEN3_4B))
            config = read_config(Path(scratch))
            print_counts("all layers", dataclasses.replace(folder, config=config))


if __name__ == "__main__":
    main()

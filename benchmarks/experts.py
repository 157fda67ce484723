"""What a mixture of experts costs to compile, and how many weights a token of one streams.

    python benchmarks/experts.py compile [--device emulator:rocket] [--quant w8a8]
    python benchmarks/experts.py stream [MODEL]

`compile` measures the CPU time to trace and compile Qwen3-30B-A3B's 48 layers of 128 experts. The
weights are zeros, and layers share them to spare memory, which saves the compiler no work.

`stream` counts on the emulator. A task of one int8 row makes one MAC for each byte of weights that
it reads, padding included, and the emulator counts the MACs of the tasks that it is sent.
"""

import argparse
import functools
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import pumice
from pumice.compiler.tiles import Tiles
from pumice.driver.discovery import open_driver
from pumice.emulator.machine import Machine
from pumice.llm import load
from pumice.llm.folder import read_outline
from pumice.llm.model import engine_of
from pumice.models import qwen3_moe
from pumice.nn.layers import BalancedWeight
from pumice.nn.loader import Loader
from pumice.runtime.device import pool_on
from pumice.runtime.opening import device_on
from pumice.store.settings import Settings

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "max_position_embeddings": 40960,
    "rope_theta": 1000000,
}


def compile_seconds(device: pumice.Device, quant: str, sizes: Sequence[int]) -> dict[int, float]:
    """By the program's rows."""
    config = replace(qwen3_moe.read_config(Settings(QWEN3_30B_A3B, "")), has_head=False)

    @functools.cache
    def zeros(shape: tuple[int, int], experts: int) -> Any:
        tiles = replace(Tiles.blank(shape, np.dtype(np.float32), quant), experts=experts)
        scales, outliers = np.ones(shape[0], np.float32), np.zeros((0, shape[1]), np.float32)
        weight = device.pack(tiles)
        return weight if quant == "f16" else BalancedWeight(weight, scales, outliers)

    network = config.network(
        Loader(pack=lambda n, shape: zeros(shape, config.tensors.experts(n[0])))
    )
    pool, seconds = pool_on(device, network.geometry), {}
    pool.grow(1)
    body = device.compile(lambda x, cos, sin: network.head(network.body(x, cos, sin, pool)))
    for rows in sizes:
        inputs = np.zeros((rows, config.hidden_size), np.float32), *config.rope.cos_sin(0, rows)
        start = time.process_time()
        body.explain(*inputs)
        seconds[rows] = time.process_time() - start
    return seconds


def streamed_and_active(name: str | Path) -> tuple[int, int]:
    """The bytes of weights that a decoded token streams as w8a8, and those that it needs."""
    config = read_outline(str(name), "w8a8")[0]
    tensors, mixture = config.tensors, vars(config)["mixture"]
    active = sum(
        math.prod(shape)
        * (mixture.top if tensors.experts(each) > 1 else 1)
        // tensors.experts(each)
        for each, shape in tensors.matrices.items()
    )
    routers = sum(4 * math.prod(tensors.shapes[x]) for x in tensors.spellings if "gate." in x)
    machine = Machine("rknpu")
    with device_on(open_driver(machine, "rknpu", None), machine) as npu:
        engine = engine_of(load(name, "w8a8", npu))
        engine.decode([5])
        before = machine.counters.macs
        engine.decode([5, 6])
        return machine.counters.macs - before + routers, active + routers // 4


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("compile", "stream"))
    parser.add_argument("model", nargs="?", default=GRANITE)
    parser.add_argument("--device", default="emulator")
    parser.add_argument("--quant", default="w4a8")
    given = parser.parse_args()
    if given.what == "compile":
        with pumice.open(given.device) as opened:
            for count, took in compile_seconds(opened, given.quant, (1, 256)).items():
                print(f"{count:3} row(s): {took:.1f} s to compile, measured")
    else:
        streamed, needed = streamed_and_active(given.model)
        print(f"{streamed:,} bytes for {needed:,} active weights: {streamed / needed:.3f}, counted")

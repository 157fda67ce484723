"""What the daemon's clients do in tests."""

import hashlib
import sys

import numpy as np

from pumice import ops
from pumice.compiler.weights import Resident
from pumice.driver.discovery import open_driver
from pumice.emulator.machine import Machine
from pumice.runtime.opening import device_on
from support.numbers import random


def mixed(device, seed):
    """A function that runs a layer on a cache and a device array, and returns a digest of that."""
    common = device.pack(random((128, 384)) / 8, quant="w8a8")
    own = device.pack(random((128, 128), seed=seed) / 8, quant="f16")
    cache, x = device.kv_cache(1, 4, 32), device.asarray(random((24, 128), seed=seed))

    def layer(x):
        qkv = (ops.rms_norm(x, np.ones(128, np.float32)) @ common).reshape(-1, 3, 4, 32)
        mixed = ops.attention(qkv[:, 0], qkv[:, 1], qkv[:, 2], cache=cache[0])
        return x + ops.silu(mixed.reshape(-1, 128)) @ own

    f = device.compile(layer)

    def work():
        cache.truncate(0)
        digest = hashlib.sha256()
        for rows in (x, x[3:4], x[5:6]):
            with cache.appending(len(rows)):
                digest.update(f(rows))
        return digest.hexdigest()

    return work


def long(device, layers, mib=0):
    """A compiled call of half a billion MACs a layer, whose client holds `mib` more in weights."""
    weight = device.pack(np.eye(1024, dtype=np.float32), quant="w8a8")
    x = random((512, 1024))
    heavy = [device.pack(np.full((4096, 4096), i, np.int8)) for i in range(mib // 16)]

    def chain(x):
        for _ in range(layers):
            x = x @ weight
        return x

    f = device.compile(chain, place="npu")
    f.explain(x)
    return lambda _held=heavy: f(x)


def with_small_windows():
    """A device with 8 MiB in each window, which reports each weight that moves to another."""

    def move(self, zone, real=Resident.move):
        real(self, zone)
        print("moved", file=sys.stderr, flush=True)

    Resident.move = move
    machine = Machine("rknpu", window_size=8 << 20)
    return device_on(open_driver(machine, "rknpu", None), machine)

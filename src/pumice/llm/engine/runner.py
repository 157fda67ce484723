"""Runs the scheduler's parts through a network on a device, and gives their logits."""

import re
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from pumice.graph.leaves import PackedWeight
from pumice.graph.node import Tensor
from pumice.graph.rewrite import ordered
from pumice.host.library import INSTRUCTION_SET
from pumice.host.types import Floats
from pumice.llm.engine.scheduler import MOST_SEQUENCES, Part, bucket
from pumice.nn.decoder import Decoder
from pumice.runtime.device import Device, pool_on

# Rows through the head at a time: each takes a vocabulary's worth of device memory.
_HEAD_ROWS = 64
# STREAM_ROWS of csrc/kernels/multiply.h. Up to so many rows cost the CPU little more than one, and
# it adds up their floats in the same order.
_CPU_ROWS = 2 if INSTRUCTION_SET == "portable" else 4
FLOAT_ROWS = 4
"""Of a decoding run with float weights. A task's rows may be padded to so many."""
_NPU_ROWS = 8  # which cost a board about a quarter more than one


class Runner:
    def __init__(self, network: Decoder, device: Device) -> None:
        geometry, sliding, kinds = network.geometry, network.sliding_layers, set[bool]()
        pool, recent = (
            pool_on(device, geometry._replace(layers=layers)) if layers else None
            for layers in (geometry.layers - sliding, sliding)
        )

        def body(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
            return network.body(x, cos, sin, pool, recent, has_npu=bool(device.cores))

        def step(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
            logits = network.head(body(x, cos, sin))
            weights = [x.op for x in ordered([logits]) if isinstance(x.op, PackedWeight)]
            kinds.update(weight.format.precision.is_float for weight in weights)
            return logits

        self.network, self.pool, self._kinds = network, pool, kinds
        self.recent = recent
        """The pool of the layers with a sliding window."""
        self._has_npu = bool(device.cores)
        self._body = device.compile(body)
        self._head = device.compile(network.head)
        self._step = device.compile(step)

    @cached_property
    def widths(self) -> tuple[int, int]:
        """The most decoded rows that get a lone row's bits in one run, and the most that are cheap.

        Sums of integers are exact. The order of a sum of floats changes beyond a few rows, on the
        CPU and in the emulator, and also if a second row moves a product from the CPU to the NPU.
        """
        plan = self._step.explain(*self._inputs([(0, [0], 0)], 1))
        places = set(re.findall(r"^\d+\. matmul.*\n +(\w+):", plan, re.M))
        cheap = _CPU_ROWS if "CPU" in places else _NPU_ROWS
        if True not in self._kinds:
            return MOST_SEQUENCES, cheap
        is_steady = not self._has_npu or (places == {"NPU"} and _CPU_ROWS == FLOAT_ROWS)
        return _CPU_ROWS if is_steady else 1, cheap

    def run(self, parts: list[Part]) -> list[Floats]:
        """The logits of each part's wanted rows. The parts are one prompt's, or all decoded."""
        for part in parts:
            if part.copy and self.pool:
                self.pool.copy(*part.copy)
            if part.copy and self.recent:
                self.recent.copy(*(part.twins[page] for page in part.copy))
        return [logits for group in self._groups(parts) for logits in self._run(group)]

    def _groups(self, parts: list[Part]) -> Iterator[list[Part]]:
        group = parts[:1]
        # The CPU's route for many rows pays only for a nearly full run.
        is_sparse = not self._has_npu and len(parts) <= MOST_SEQUENCES - _CPU_ROWS
        for part in parts[1:]:
            if sum(len(x.ids) for x in (*group, part)) > (
                _CPU_ROWS if is_sparse else self.widths[0]
            ):
                yield group
                group = []
            group.append(part)
        yield group

    def _run(self, parts: list[Part]) -> list[Floats]:
        ends = np.cumsum([len(part.ids) for part in parts]).tolist()
        is_prompt = parts[0].entry.is_prompt
        rows = bucket(ends[-1], is_prompt)
        inputs = self._inputs([(x.entry.start, x.ids, x.sequence.prompt) for x in parts], rows)
        if self.pool:
            self.pool.point_at([part.entry for part in parts])
        if self.recent:
            self.recent.point_at([part.in_window(self.network.window) for part in parts])
        if rows == 1:  # one program, and through the daemon one message
            return [self._step(*inputs)[: parts[0].wanted]]
        hidden = self._body(*inputs)
        wanted = np.concatenate(
            [hidden[e - x.wanted : e] for x, e in zip(parts, ends, strict=True)]
        )
        blocks = [np.empty((0, self.network.config.vocab_size), np.float32)]
        for start in range(0, len(wanted), _HEAD_ROWS):
            block = wanted[start : start + _HEAD_ROWS]
            size = bucket(len(block), is_prompt=parts[0].sequence.watch is not None)
            blocks.append(self._head(_padded([block], size))[: len(block)])
        logits = blocks[1] if len(blocks) == 2 else np.concatenate(blocks)
        return np.split(logits, np.cumsum([part.wanted for part in parts[:-1]], dtype=int))

    def _inputs(self, pieces: list[tuple[int, list[int], int]], rows: int) -> list[Floats]:
        """Embeddings, cosines and sines. A piece is a position, ids and its prompt's length."""
        embed, rope = self.network.embedding, self.network.config.rope
        found = [(embed(ids), *rope.cos_sin(at, len(ids), prompt)) for at, ids, prompt in pieces]
        return [_padded(list(arrays), rows) for arrays in zip(*found, strict=True)]


def _padded(arrays: list[Floats], rows: int) -> Floats:
    padding = np.zeros((rows - sum(map(len, arrays)), arrays[0].shape[1]), np.float32)
    return np.concatenate([*arrays, padding])

"""Measures the training kernels beside PyTorch: python benchmarks/training_kernels.py.

Each figure is the best of a few forward and backward passes, at the sizes of Qwen3.5-0.8B with
1,024 tokens. Both sides have the same threads, take turns, and must agree on the gradients.
"""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from pumice.host import library, threads
from pumice.torch.kernels.cross_entropy import head_cross_entropy, head_gradients
from pumice.torch.kernels.delta import causal_conv, delta_rule
from pumice.torch.kernels.modules import patches
from pumice.torch.kernels.rowwise import swiglu

TOKENS, WIDTH, INNER, VOCABULARY, HEADS, HEAD_DIM = 1024, 1024, 3584, 248320, 16, 128
EPS, AGREEMENT = 1e-6, 1e-4
SECONDS_PER_CASE, LEAST_RUNS = 2.0, 3

Clock = Callable[[], float]
Pass = Callable[[], tuple[float, list[Tensor]]]
"""Returns its time, and results to compare."""


class Case(NamedTuple):
    name: str
    ours: Pass
    theirs: Pass


def both_ways(clock: Clock, function: Callable[..., Tensor], inputs: list[Tensor]) -> Pass:
    d_out = torch.randn(function(*inputs).shape, generator=torch.Generator().manual_seed(0))

    def run() -> tuple[float, list[Tensor]]:
        start = clock()
        gradients = torch.autograd.grad(function(*inputs), inputs, d_out)
        return clock() - start, list(gradients)

    return run


class StoredHead:
    """Hands out stored logits in place of products. Its own time is left out."""

    def __init__(self, logits: Tensor, clock: Clock) -> None:
        self.stored, self.clock, self.seconds = logits.detach().numpy(), clock, 0.0
        self.zeros = torch.zeros(TOKENS, WIDTH)
        self.first_rows: list[Tensor] = []

    def logits(self, x: Tensor, part: Tensor, first: int, out: Tensor) -> None:
        start = self.clock()
        out.numpy()[:] = self.stored[:, first : first + len(part)]
        self.seconds += self.clock() - start

    def input_gradient(self, d_logits: Tensor, part: Tensor, first: int) -> Tensor:
        return self.zeros

    def weight_gradient(self, d_logits: Tensor, x: Tensor, out: Tensor) -> None:
        self.first_rows.append(d_logits[0] / TOKENS)


def cross_entropy(clock: Clock) -> Case:
    logits = torch.randn(TOKENS // 16, VOCABULARY).mul_(3).repeat(16, 1).requires_grad_()
    labels, x = torch.randint(VOCABULARY, (TOKENS,)), leaf(TOKENS, WIDTH)
    weight = leaf(1, WIDTH).expand(VOCABULARY, WIDTH)

    def ours() -> tuple[float, list[Tensor]]:
        head = StoredHead(logits, clock)
        start = clock()
        with torch.no_grad():
            total, kept, powers = head_cross_entropy(x, weight, labels, head, -100, True, True)
            head_gradients(x, weight, head, kept, 1 / TOKENS, powers)
        loss = (total / TOKENS).float()
        return clock() - start - head.seconds, [loss, torch.cat(head.first_rows)]

    def theirs() -> tuple[float, list[Tensor]]:
        start = clock()
        loss = functional.cross_entropy(logits, labels)
        (d_logits,) = torch.autograd.grad(loss, logits)
        return clock() - start, [loss.detach(), d_logits[0].clone()]

    return Case("cross-entropy, without the head's products", ours, theirs)


def leaf(*shape: int) -> Tensor:
    return torch.randn(shape).requires_grad_()


def their_rule(qkv: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    q, k, v = qkv.view(1, TOKENS, 3, HEADS, HEAD_DIM).unbind(2)
    return qwen.torch_chunk_gated_delta_rule(q, k, v, g, beta, use_qk_l2norm_in_kernel=True)[0]


def cases(clock: Clock) -> Iterator[Case]:
    def case(name: str, inputs: list[Tensor], *sides: Callable[..., Tensor]) -> Case:
        return Case(name, *(both_ways(clock, side, inputs) for side in sides))

    yield cross_entropy(clock)
    qkv = leaf(1, TOKENS, 3 * HEADS * HEAD_DIM)
    g, beta = (torch.rand(1, TOKENS, HEADS).mul_(top).requires_grad_() for top in (-0.2, 1))
    yield case(
        "Gated DeltaNet",
        [qkv, g, beta],
        lambda *inputs: delta_rule(*inputs, HEADS, HEAD_DIM)[0],
        their_rule,
    )
    yield case(
        "its convolution",
        [qkv, leaf(qkv.shape[-1], 4)],
        causal_conv,
        lambda x, weight: qwen.causal_conv1d_fn(x.mT, weight, activation="silu").mT,
    )
    norm, gated = qwen.Qwen3_5RMSNorm(WIDTH, EPS), qwen.Qwen3_5RMSNormGated(HEAD_DIM, EPS)
    fast_norm, fast_gated = patches(norm), patches(gated)
    yield case(
        "RMSNorm",
        [leaf(TOKENS, WIDTH), norm.weight],
        lambda x, _: fast_norm(x),
        lambda x, _: norm(x),
    )
    yield case(
        "gated RMSNorm",
        [leaf(TOKENS * HEADS, HEAD_DIM), leaf(TOKENS * HEADS, HEAD_DIM), gated.weight],
        lambda x, gate, _: fast_gated(x, gate),
        lambda x, gate, _: gated(x, gate),
    )
    yield case(
        "SwiGLU",
        [leaf(TOKENS, INNER), leaf(TOKENS, INNER)],
        swiglu,
        lambda gate, up: functional.silu(gate) * up,
    )


def measure(case: Case) -> dict[str, float]:
    runs, deadline = [], time.perf_counter() + SECONDS_PER_CASE
    while len(runs) < LEAST_RUNS or time.perf_counter() < deadline:
        (ours, results), (theirs, expected) = case.ours(), case.theirs()
        runs.append((ours, theirs))
    pairs = zip(results, expected, strict=True)
    error = max(float((a - b).abs().max() / b.abs().max()) for a, b in pairs)
    if not error <= AGREEMENT:
        raise SystemExit(f"{case.name}: the results differ by {error:.2g}")
    ours, theirs = map(min, zip(*runs, strict=True))
    return {"pumice_ms": 1e3 * ours, "pytorch_ms": 1e3 * theirs, "ratio": theirs / ours}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=threads.count())
    parser.add_argument("--cpu-time", action="store_true", help="for one thread of a busy machine")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    count = 1 if options.cpu_time else options.threads
    threads.set_count(count)
    torch.set_num_threads(count)
    torch.manual_seed(0)
    clock = time.process_time if options.cpu_time else time.perf_counter
    results = {case.name: measure(case) for case in cases(clock)}
    if options.json:
        print(json.dumps({"kind": "measured", "threads": count, "cases": results}))
        return
    kind = "CPU" if options.cpu_time else "wall"
    print(f"Measured in {kind} time on {count} thread(s), {library.INSTRUCTION_SET}")
    print(f"{'forward and backward':<44}{'pumice, ms':>12}{'PyTorch, ms':>13}{'ratio':>8}")
    for name, row in results.items():
        print(f"{name:<44}{row['pumice_ms']:>12.1f}{row['pytorch_ms']:>13.1f}{row['ratio']:>8.1f}")


if __name__ == "__main__":
    main()

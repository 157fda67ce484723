"""Attention, and the rotary embedding that precedes it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pumice.compiler.builder import Builder
from pumice.compiler.chain import composites, sources
from pumice.compiler.chain.attention import Core
from pumice.compiler.chain.expand import Expansion
from pumice.compiler.chain.forms import FP16
from pumice.compiler.chain.values import Input, Value
from pumice.compiler.lower import attention as paged
from pumice.compiler.lower.host import Cpu
from pumice.compiler.place import by_cost, require_forms
from pumice.compiler.target import Target
from pumice.compiler.view import View
from pumice.graph.node import Tensor, lift, make_node
from pumice.graph.op import Access, Op, Placement, Refusal, Type, Work
from pumice.host.sizes import round_up
from pumice.host.types import Array
from pumice.isa.geometry import Workload
from pumice.opset import checks
from pumice.opset.norms import RmsNorm

_WIDEST_ROPE = 1024
_FLOAT_BYTES = 4


class Rope(Op):
    name = "rope"
    operands = ("x", "cos", "sin")
    access = Access.ROWS
    examples = ((lambda x, a, b: rope(x, a, b), "float32[5, 3, 40]", *2 * ["float16[5, 16]"]),)

    def infer(self, x: Tensor, cos: Tensor, sin: Tensor) -> Type:
        x, cos, sin = (checks.floats(self.name, value) for value in (x, cos, sin))
        fits = x.ndim == 3 and cos.ndim == 2 and cos.shape == sin.shape and len(cos) == len(x)
        if not fits or not 0 < 2 * cos.shape[1] <= x.shape[2]:
            raise ValueError(
                "rope takes x [tokens, heads, D] and cos, sin [tokens, R / 2] with R up to D, "
                f"not {x.shape}, {cos.shape} and {sin.shape}"
            )
        return Type(x.shape, x.dtype)

    def reference(self, x: Array, cos: Array, sin: Array) -> Array:
        first, second, rest = np.split(x, [cos.shape[1], 2 * cos.shape[1]], axis=-1)
        cos, sin = cos[:, None], sin[:, None]
        return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1)

    def cpu(self, cpu: Cpu) -> None:
        _, heads, head_dim = cpu.node.shape
        fields = cpu.rows(width=heads * head_dim) | {"heads": heads, "head_dim": head_dim}
        fields |= {"cos": cpu.dense("cos"), "sin": cpu.dense("sin"), "out": cpu.out().address}
        cpu.call("rope", rotary=2 * cpu.view("cos").shape[1], **fields)

    def npu(self, chain: Expansion) -> Value:
        (_, heads, head_dim), inputs = chain.node.shape, chain.node.inputs
        if head_dim > _WIDEST_ROPE:
            raise Refusal(f"its heads are wider than {_WIDEST_ROPE}")
        half = inputs["cos"].shape[1]
        width = head_dim + 6 * half
        source = sources.rope_factors(inputs["cos"], inputs["sin"], heads, width)
        factors = Input(precision=FP16, width=width, source=source)
        return composites.rope(chain.forms, chain.operand(), factors, half)


def rope(x: Any, cos: Any, sin: Any) -> Any:
    """Rotates x [tokens, heads, D] by cos and sin [tokens, R / 2], pairing i with i + R / 2."""
    return make_node(Rope(), x, cos, sin)


@dataclass(frozen=True)
class CacheLayer:
    """What `ops.attention` takes as `cache`. `context` and `appends` are the runtime's.

    A node may compute one chunk of a run, which has so many rows before and after its own.
    """

    pool: Any
    layer: int
    context: Any = None
    appends: Any = None
    rows_before: int = 0
    rows_after: int = 0


class Remembering(Op):
    """An op whose `cache` may keep a state for each sequence between calls."""

    cache: CacheLayer | None

    @property
    def resource(self) -> object:
        return self.cache and self.cache.pool

    @property
    def owner(self) -> object:
        return self.cache and self.cache.context and self.cache.context.site.owner

    def own_tokens(self, tokens: range, rows: int) -> range:
        """Of those that a run appends, the ones in a node with so many rows."""
        return tokens[self.cache.rows_before :][:rows] if self.cache else range(rows)


@dataclass(frozen=True, eq=False)
class Attention(Remembering):
    """`scale` includes those of an int8 q and k. A `window` or `cap` of 0 is none.

    A fourth operand, `bias` [queries, heads, tokens], is added to the scores. Its first two sizes
    may be 1.
    """

    causal: bool
    scale: float
    bound: float | None
    v_scale: float
    cache: CacheLayer | None
    window: int = 0
    cap: float = 0
    name = "attention"
    operands = ("q", "k", "v")
    examples = (
        (lambda q, k, v: attention(q, k, v), "float32[5, 4, 24]", *2 * ["float32[300, 2, 24]"]),
        (lambda q, k: attention(q, k, -k, causal=False, bound=6), *2 * ["float16[9, 2, 16]"]),
        (lambda q, k: attention(q, k, -k, window=4, soft_cap=0.5), *2 * ["float32[9, 2, 16]"]),
        (
            lambda q, k, bias: make_node(Attention(False, 0.3, None, 1, None), q, k, -k, bias),
            *("float32[133, 4, 8]", "float32[261, 2, 8]", "float16[133, 4, 261]"),
        ),
    )

    def operand_names(self, count: int) -> tuple[str, ...]:
        return (*self.operands, "bias") if count == 4 else super().operand_names(count)

    def infer(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Type:
        shapes = f"q {q.shape}, k {k.shape} and v {v.shape}"
        if self.bound is None or any(x.dtype != np.int8 for x in (q, k, v)):
            q, k, v = (checks.floats(self.name, x) for x in (q, k, v))
            checks.unscaled(self.name, q.dtype, 1, v_scale=self.v_scale)
        checks.positive(self.name, "v_scale", self.v_scale)
        checks.finite(self.name, "scale", self.scale)
        if self.bound is not None:
            checks.finite(self.name, "bound", self.bound)
            if self.cache is not None:
                raise ValueError("attention takes a bound or a cache, not both")
            if self.window or self.cap:
                raise ValueError("attention takes no window or soft_cap beside a bound")
        if self.window != 0:
            _check_window(self.window, self.causal)
        if self.cap != 0:
            _check_cap(self.cap)
        if q.ndim != 3 or k.ndim != 3 or k.shape != v.shape or q.shape[2] != k.shape[2]:
            raise ValueError(
                "attention takes q [queries, heads, D] and k, v [tokens, kv_heads, D], "
                f"not {shapes}"
            )
        if not all(k.shape[1:]) or q.shape[1] % k.shape[1]:
            raise ValueError(f"attention: the heads aren't a multiple of the KV heads in {shapes}")
        if len(q) > len(k) and (self.causal or not len(k)):
            raise ValueError(f"attention: there are more queries than tokens in {shapes}")
        if self.cache is not None:
            if not isinstance(self.cache, CacheLayer):
                raise TypeError("attention: give one layer of a KV cache, as cache[layer]")
            if k.shape != (held := (len(q), *self.cache.pool.geometry[1:3])):
                raise ValueError(
                    f"attention: this cache takes k and v of shape {held}, not {k.shape}"
                )
        if bias is not None:
            self._check_bias(checks.floats(self.name, bias), (*q.shape[:2], len(k)))
        return Type(q.shape, np.float32)

    def _check_bias(self, bias: Tensor, scores: tuple[int, ...]) -> None:
        if self.cache is not None or self.bound is not None or self.window:
            raise ValueError("attention takes no bias beside a cache, a bound or a window")
        pairs = zip(bias.shape[:2], scores, strict=False)
        if bias.shape[2:] != scores[2:] or any(size not in (1, full) for size, full in pairs):
            raise ValueError(f"attention: a bias of {bias.shape} doesn't fit scores of {scores}")

    def reference(self, q: Array, k: Array, v: Array, *bias: Array) -> Array:
        """As if the cache were empty."""
        q, k, v = (x.astype(np.float32, copy=False) for x in (q, k, v))
        seen = np.tri(len(q), len(k), len(k) - len(q) if self.causal else len(k), bool)
        if self.window:
            seen &= ~np.tri(len(q), len(k), len(k) - len(q) - min(self.window, len(k)), bool)
        out = np.empty_like(q)
        for head in range(q.shape[1]):
            shared = head * k.shape[1] // q.shape[1]
            scores = q[:, head] @ k[:, shared].T * self.scale
            scores = np.tanh(scores / self.cap) * self.cap if self.cap else scores
            scores = scores + sum(each[:, head % each.shape[1]] for each in bias)
            scores = np.where(seen, scores, -np.inf)
            odds = np.exp(scores - scores.max(axis=1, keepdims=True))
            out[:, head] = odds @ v[:, shared] / odds.sum(axis=1, keepdims=True) * self.v_scale
        return out

    def weigh(self, node: Tensor, target: Target) -> Placement:
        if self.bound is not None:
            Core(target, node)  # which raises if the target lacks a primitive
            return Placement(True, "the bound asks for the chain")
        if node.shape[-1] > paged.NPU_HEAD_DIM:
            raise Refusal(f"its heads are wider than {paged.NPU_HEAD_DIM}")
        require_forms(target, FP16)
        if self.cache:
            if len(node) == 1:
                return Placement(False, "one query can't repay two submits for each page")
            return Placement(True, "prefill")
        tokens = len(node.inputs["k"])
        cpu_us = target.profile.on_cpu(Workload(FP16, 2 * node.size * self._seen(tokens), 0, 0, 0))
        # Either side pays for the softmax.
        return by_cost(paged.npu_cost(node, target, 0, tokens).npu_us, cpu_us)

    def lower(self, builder: Builder, node: Tensor) -> list[View]:
        if self.bound is not None and node.on_npu:
            return [Core(builder.target, node).lower(builder)]
        return [paged.lower(builder, node)]

    def work(self, node: Tensor, target: Target, tokens: range) -> Work:
        profile, k = target.profile, node.inputs["k"]
        tokens = self.own_tokens(tokens, len(k))
        # A product's own cost has the reading of the sums that it hands over.
        taken = self.operands if self.settings.get("takes_sums") else ()
        read = sum(x.size for name, x in node.inputs.items() if name not in taken)
        reading = Work(cpu_us=read * _FLOAT_BYTES / profile.host_rate)
        if node.on_npu:
            return paged.npu_cost(node, target, tokens.start, len(tokens)).plus(reading)
        seen = self._seen(tokens.stop)
        cache_bytes = FP16.nbytes(2 * seen * k.shape[1] * k.shape[2])
        work = Workload(FP16, 2 * node.size * seen, 0, cache_bytes, 0)
        return Work(cpu_us=profile.on_cpu(work), streamed=cache_bytes).plus(reading)

    def _seen(self, tokens: int) -> int:
        return min(tokens, self.window or tokens)

    def counts(self, node: Tensor) -> dict[str, int]:
        rows, heads, head_dim = node.shape
        macs = 2 * rows * heads * round_up(head_dim, 32) * len(node.inputs["k"])
        return {"heads": heads, "MACs": macs}


@dataclass(frozen=True, eq=False)
class FusedAttention(Attention):
    """One pass normalises and rotates the queries and keys, and appends to the cache.

    `fused` names its operands after q, k and v. Only the compiler makes this op.
    """

    fused: tuple[str, ...] = ()
    eps: float = 0
    takes_sums: bool = False

    def title(self, node: Tensor) -> str:
        names = [self.name, *["rms_norm"] * ("q_norm" in self.fused)]
        names += ["rope"] * ("cos" in self.fused)
        shapes = " ".join(str(list(node.inputs[name].shape)) for name in self.operands)
        return f"{' + '.join(names)} {shapes} -> {node.dtype}"

    def reference(self, q: Array, k: Array, v: Array, *others: Array) -> Array:
        given = dict(zip(self.fused, others, strict=True))
        if "q_norm" in given:
            norm = RmsNorm(self.eps).reference
            q, k = norm(q, given["q_norm"]), norm(k, given["k_norm"])
        if "cos" in given:
            q, k = (Rope().reference(x, given["cos"], given["sin"]) for x in (q, k))
        return super().reference(q, k, v)


def _check_window(window: Any, causal: bool) -> int:
    if not 0 < (size := checks.integer("attention", "window", window)) < 2**31:
        raise ValueError(f"attention: window must be from 1 to 2**31 - 1, or None, not {window}")
    if not causal:
        raise ValueError("attention takes a window only if it is causal")
    return size


def _check_cap(cap: Any) -> float:
    if not 2**-20 <= (bound := checks.positive("attention", "soft_cap", cap)) <= 2**20:
        raise ValueError(f"attention: soft_cap must be from 2**-20 to 2**20, or None, not {cap}")
    return bound


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = True,
    scale: float | None = None,
    cache: CacheLayer | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    bound: float | None = None,
    q_scale: float = 1,
    k_scale: float = 1,
    v_scale: float = 1,
) -> Any:
    """softmax(q k^T * scale) v for each head, as float32 [queries, heads, D].

    q is [queries, heads, D], and k and v are [tokens, kv_heads, D], where each KV head serves
    heads / kv_heads consecutive heads. The queries are the last of the tokens. `scale` defaults to
    1 / sqrt(D). With `cache`, a layer of a `KVCache`, k and v are appended to it and the queries
    attend to all that it holds.

    With `window`, a query sees only the last so many tokens, its own among them. With `soft_cap`,
    each scaled score s becomes soft_cap * tanh(s / soft_cap).

    `bound` promises that no scaled score is larger, and that each row's come near it. The NPU then
    runs the whole core as one chain, and raises if the promise is broken. That chain also takes
    int8 operands, which stand for q * q_scale, k * k_scale and v * v_scale.
    """
    q, scales = lift(q), {"q_scale": q_scale, "k_scale": k_scale}
    if bound is None or q.dtype != np.int8:
        checks.unscaled("attention", checks.floats("attention", q).dtype, 1, **scales)
    q_scale, k_scale = (checks.positive("attention", *item) for item in scales.items())
    if scale is None:
        scale = max((*q.shape[-1:], 1)) ** -0.5
    scale = checks.finite("attention", "scale", scale) * (q_scale * k_scale)
    window = 0 if window is None else _check_window(window, causal)
    cap = 0 if soft_cap is None else _check_cap(soft_cap)
    return make_node(Attention(bool(causal), scale, bound, v_scale, cache, window, cap), q, k, v)

import numpy as np
import pytest
from support import twins
from support.numbers import error, random

from pumice.errors import PumiceError
from pumice.host.call import Call

pytestmark = pytest.mark.usefixtures("instruction_set")


def blank(x):
    return np.full(x.shape, np.nan, np.float32)


class Rule:
    def __init__(self, batch, tokens, key_heads, heads, key_dim, value_dim, decay=0.1):
        self.sizes = {"batch": batch, "tokens": tokens, "key_heads": key_heads, "heads": heads}
        self.sizes |= {"key_dim": key_dim, "value_dim": value_dim}
        gates, state = (batch, tokens, heads), (batch, heads, key_dim, value_dim)
        self.inputs = {
            "qkv": random((batch, tokens, 2 * key_heads * key_dim + heads * value_dim)),
            "g": -decay * abs(random(gates, seed=1)),
            "beta": 1 / (1 + np.exp(random(gates, seed=2))),
            "initial": random(state),
        }
        self.d_out, self.d_final = random((*gates, value_dim), seed=3), random(state, seed=4)

    def forward(self, **changes):
        results = {"out": blank(self.d_out), "final": blank(self.d_final)}
        fields = self.inputs | self.sizes | results | changes
        Call("delta_rule", **fields).run()
        return fields["out"], fields["final"]

    def backward(self, d_final=..., **changes):
        batch, tokens, _, heads, key_dim, value_dim = self.sizes.values()
        trail = blank(np.empty((batch, heads, -(-tokens // 128), key_dim + 128, value_dim)))
        self.forward(trail=trail, **changes)
        gradients = {f"d_{name}": blank(x) for name, x in self.inputs.items()}
        given = {name: self.inputs[name] for name in ("qkv", "g", "beta")} | {"trail": trail}
        given |= {"d_out": self.d_out, "d_final": self.d_final if d_final is ... else d_final}
        Call("delta_rule_backward", **self.sizes, **given, **gradients).run()
        return list(gradients.values())

    def expected(self):
        return twins.delta_rule(*twins.wide(*self.inputs.values()), self.sizes["key_heads"])

    def loss(self, *inputs):
        out, final = twins.delta_rule(*inputs, self.sizes["key_heads"])
        return (out * self.d_out).sum() + (final * self.d_final).sum()


SIZES = [
    (1, 1, 1, 1, 16, 16),
    (2, 3, 2, 4, 5, 19),
    (1, 32, 1, 2, 32, 16),
    (2, 33, 2, 2, 7, 3),
    (2, 290, 1, 2, 6, 5),
    (1, 77, 2, 6, 20, 40),
]


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("decay", [0, 0.1, 30])
def test_the_rule_and_its_gradients(sizes, decay):
    rule = Rule(*sizes, decay)
    rule.inputs["g"][:, ::2] /= 30
    for result, expected in zip(rule.forward(), rule.expected(), strict=True):
        assert error(result, expected) < 3e-6
    assert twins.gradient_error(rule.loss, rule.inputs.values(), rule.backward()) < 1e-5


def test_no_state_means_zeros_and_the_checks_can_fail():
    rule = Rule(*SIZES[-1])
    (out, _), gradients = rule.forward(initial=None), rule.backward(initial=None, d_final=None)
    assert error(out, rule.expected()[0]) > 0.1
    assert twins.gradient_error(rule.loss, rule.inputs.values(), gradients) > 0.01
    rule.inputs["initial"][:] = rule.d_final[:] = 0
    assert error(out, rule.expected()[0]) < 3e-6
    assert twins.gradient_error(rule.loss, rule.inputs.values(), gradients) < 1e-5


@pytest.mark.parametrize("g", [-1e4, -np.inf])
def test_total_decay_forgets_and_stays_finite(g):
    rule = Rule(1, 70, 1, 2, 8, 8)
    rule.inputs["g"][:, [5, 6, 40]] = g
    assert error(rule.forward()[0], rule.expected()[0]) < 3e-6
    gradients = rule.backward()
    assert all(np.isfinite(x).all() for x in gradients)
    assert not gradients[1][:, [5, 6, 40]].any()


def test_a_repeated_key_and_a_zero_key():
    rule = Rule(1, 70, 1, 1, 8, 8, decay=0)
    rule.inputs["qkv"][..., 8:16] = rule.inputs["qkv"][0, 0, 8:16]
    rule.inputs["qkv"][:, 50:, :16] = 0
    rule.inputs["beta"][:] = 1
    assert error(rule.forward()[0], rule.expected()[0]) < 1e-5


@pytest.mark.parametrize("tokens", [0, 2, 40])
def test_the_state_may_change_in_place(tokens):
    rule = Rule(1, tokens, 1, 2, 8, 8)
    _, final = rule.forward()
    assert np.array_equal(final, rule.inputs["initial"]) == (tokens == 0)
    assert np.array_equal(rule.forward(final=rule.inputs["initial"])[1], final)


def test_heads_must_share_keys_evenly():
    with pytest.raises(PumiceError, match="Invalid argument"):
        Rule(1, 4, 2, 3, 8, 8).forward()


def test_the_rule_on_any_threads(on_any_threads):
    rule = Rule(2, 70, 3, 6, 32, 32)
    on_any_threads(lambda: np.concatenate([*rule.forward(), *rule.backward()], axis=None))


def convolve(x, weight, history=None):
    sizes = dict(zip(("batch", "tokens", "channels"), x.shape, strict=True), taps=len(weight))
    out = blank(x)
    fields = {"x": x, "x_stride": x.strides[1], "weight": weight, "history": history, "out": out}
    Call("causal_conv", **fields, **sizes).run()
    return out


def convolve_backward(x, weight, d_out):
    sizes = dict(zip(("batch", "tokens", "channels"), x.shape, strict=True), taps=len(weight))
    gradients = {"d_x": blank(x), "d_weight": blank(weight)}
    Call("causal_conv_backward", x=x, weight=weight, d_out=d_out, **gradients, **sizes).run()
    return list(gradients.values())


@pytest.mark.parametrize(("tokens", "channels", "taps"), [(1, 3, 4), (2, 8, 1), (21, 301, 4)])
def test_the_convolution_and_its_gradients(tokens, channels, taps):
    x, weight = random((2, tokens, channels)), random((taps, channels))
    d_out = random(x.shape, seed=1)
    expected = twins.causal_conv(*twins.wide(x, weight))
    assert error(convolve(x, weight), expected) < 1e-6 < error(convolve(-x, weight), expected)

    def loss(x, weight):
        return (twins.causal_conv(x, weight) * d_out).sum()

    assert twins.gradient_error(loss, (x, weight), convolve_backward(x, weight, d_out)) < 3e-6


@pytest.mark.parametrize("tokens", [1, 2, 9])
def test_the_convolution_goes_on_from_its_history(tokens):
    x, weight = random((2, 3 + tokens, 21)), random((4, 21))
    rest = convolve(x[:, 3:].copy(), weight, history=x[:, :3].copy())
    assert np.array_equal(rest, convolve(x, weight)[:, 3:])


def test_the_convolution_on_any_threads(on_any_threads):
    x, weight = random((2, 30, 1100)), random((4, 1100))
    on_any_threads(
        lambda: np.concatenate([convolve(x, weight), *convolve_backward(x, weight, x)], axis=None)
    )


def test_a_layer_gives_the_same_bits_wherever_its_tokens_are_cut():
    sizes = {"taps": 4, "key_heads": 2, "heads": 4, "key_dim": 5, "value_dim": 37}
    channels, tokens = 2 * 2 * 5 + 4 * 37, 23
    x, weight = random((tokens, channels + 11)), random((4, channels))
    rate, step_bias = abs(random((4,))), random((4,), seed=1)
    fields = {"weight": weight, "rate": rate, "step_bias": step_bias, "gates": channels + 3}

    def run(counts):
        state, outputs = np.zeros(9 + 3 * channels + 4 * 5 * 37, np.float32), []
        for part in np.split(x, np.cumsum(counts)[:-1]):
            padded = np.pad(part, ((0, 2), (0, 0)), constant_values=np.nan)
            after, out = blank(state), np.full((len(padded), 4, 37), np.nan, np.float32)
            batch = np.zeros((2, 7), np.int64)
            batch[0, 1] = batch[1, 2] = len(part)
            batch[0, 5:] = state.ctypes.data, after.ctypes.data
            rows = {"x": padded, "x_stride": padded.strides[0], "rows": len(padded)}
            places = {"batch": np.array([batch.ctypes.data]), "offset": 9}
            places |= {"work": blank(padded), "out": out}
            Call("delta_layer", **rows, **places, **fields, **sizes).run()
            assert not out[len(part) :].any()
            state, outputs = after, [*outputs, out[: len(part)]]
        return np.concatenate(outputs)

    qkv = twins.causal_conv(*twins.wide(x[None, :, :channels], weight))
    beta, g = 1 / (1 + np.exp(-x[None, :, -8:-4])), -rate * np.logaddexp(x[:, -4:] + step_bias, 0)
    expected, _ = twins.delta_rule(qkv, g[None], beta, np.zeros((1, 4, 5, 37)), 2)
    assert error(run([tokens]), expected[0]) < 3e-6
    assert np.array_equal(run([1, 2, 1, 14, 5]), run([tokens]))


def test_sigmoid_gate():
    x, gate = random((2, 67))
    out = blank(x)
    Call("sigmoid_gate", x=x, gate=gate, out=out, count=67).run()
    assert error(out, x / (1 + np.exp(-gate))) < 1e-6 < error(out, gate / (1 + np.exp(-x)))

import numpy as np
import pytest

import pumice
from pumice import ops

F16, I8, I32 = (np.ones((4, 8), dtype) for dtype in (np.float16, np.int8, np.int32))
HEADS = np.ones((4, 2, 8), np.float16)

WRONG = [
    (TypeError, "add", lambda: ops.add(F16, I8)),
    (TypeError, "add", lambda: ops.add(I8.astype(np.int64), 1)),
    (TypeError, "add", lambda: ops.add(F16, F16, a_scale=2)),
    (ValueError, "add", lambda: ops.add(F16, F16.T)),
    (ValueError, "add", lambda: ops.add(I8, 300)),
    (ValueError, "add", lambda: ops.add(I8, I8, out_scale=0)),
    (ValueError, "mul", lambda: ops.mul(0.5, I8)),
    (ValueError, "mul", lambda: ops.mul(F16, 1e6)),
    (ValueError, "mul", lambda: ops.mul(I8, I8, scale=1e9)),
    (ValueError, "scale", lambda: ops.scale(F16, F16[:, 0])),
    (TypeError, "requantize", lambda: ops.requantize(F16, 1)),
    (TypeError, "requantize", lambda: ops.requantize(I32, 1, dtype=np.float16)),
    (TypeError, "requantize", lambda: ops.requantize(I32, [1, 2])),
    (ValueError, "requantize", lambda: ops.requantize(I32, np.nan)),
    (ValueError, "requantize", lambda: ops.requantize(I32, 1, zero_point=128)),
    (ValueError, "row_max", lambda: ops.row_max(F16[:, :0])),
    (TypeError, "silu", lambda: ops.silu(I8)),
    (TypeError, "gelu", lambda: ops.gelu(F16, in_scale=1)),
    (TypeError, "exp", lambda: ops.exp(I32, in_scale=1, out_scale=1)),
    (ValueError, "rsqrt", lambda: ops.rsqrt(I8, in_scale=-1, out_scale=1)),
    (TypeError, "lut", lambda: ops.lut(F16, np.tanh)),
    (ValueError, "lut", lambda: ops.lut(F16, np.log, domain=(-1, 1))),
    (ValueError, "lut", lambda: ops.lut(F16, np.sum, domain=(-1, 1))),
    (TypeError, "softmax", lambda: ops.softmax(I8)),
    (ValueError, "rms_norm", lambda: ops.rms_norm(F16, F16[0], -1)),
    (TypeError, "l2_norm", lambda: ops.l2_norm(I8)),
    (ValueError, "rope", lambda: ops.rope(HEADS, F16, F16)),
    (TypeError, "matmul", lambda: ops.matmul(I8, I8.T, accumulate_on_chip=True)),
    (TypeError, "attention", lambda: ops.attention(HEADS, HEADS, HEADS, bound=1, q_scale=2)),
    (ValueError, "attention", lambda: ops.attention(HEADS, HEADS, HEADS, bound=np.inf)),
    (TypeError, "attention", lambda: ops.attention(HEADS, HEADS, HEADS, scale="large")),
    (ValueError, "exp", lambda: ops.exp(F16, bound=10**400)),
]


@pytest.mark.parametrize(("kind", "name", "call"), WRONG)
def test_a_wrong_call_raises_while_tracing_and_names_the_op(kind, name, call):
    with pumice.open("cpu") as device, pytest.raises(kind, match=f"^{name}"):
        device.compile(call).explain()


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda: ops.requantize(I32, 0.5), "only a matmul's own task"),
        (lambda: ops.mul(I32, I32), "int32"),
        (lambda: ops.row_max(I8.astype(np.int16)), "int16"),
        (lambda: ops.attention(HEADS, HEADS, HEADS, bound=1e17), "bound is beyond"),
    ],
)
def test_what_has_no_program_is_refused_with_the_reason(npu, call, reason):
    with pytest.raises(pumice.PlacementError, match=reason):
        npu.compile(call, place="npu")()
    assert reason in npu.compile(call).explain()


def test_an_op_runs_at_once_with_settings_of_any_kind():
    assert (ops.requantize(I32, np.float32(300), dtype=np.dtype("i2")) == 300).all()
    assert (ops.requantize(I32, np.array(300)) == 127).all()
    assert (ops.lut(F16, np.square, domain=[2, 3]) == 4).all()
    assert (ops.lut(F16, np.negative, domain=[2, 3]) == -2).all()
    assert ops.silu(F16[:0]).shape == (0, 8)

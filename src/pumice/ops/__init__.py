"""The operations that a compiled function may use.

Called on plain arrays, outside a compiled function, each runs at once on its operands' device, or
else on the default one.
"""

from pumice.ops.activations import exp, gelu, lut, rsqrt, silu
from pumice.ops.attention import attention, rope
from pumice.ops.basic import add, matmul, mul, requantize, row_max, scale
from pumice.ops.norms import l2_norm, rms_norm, softmax

__all__ = [
    "add",
    "attention",
    "exp",
    "gelu",
    "l2_norm",
    "lut",
    "matmul",
    "mul",
    "requantize",
    "rms_norm",
    "rope",
    "row_max",
    "rsqrt",
    "scale",
    "silu",
    "softmax",
]

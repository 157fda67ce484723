"""The operations that a compiled function may use.

Called on plain arrays, outside a compiled function, each runs at once on its operands' device, or
else on the default one.
"""

from pumice.ops.attention import attention, rope
from pumice.ops.basic import add, matmul, mul, silu
from pumice.ops.norms import rms_norm

__all__ = ["add", "attention", "matmul", "mul", "rms_norm", "rope", "silu"]

"""The parts of a training step that stay on the CPU, as C kernels with gradients.

They take CPU tensors of float32, bfloat16 or float16, and compute in float32. No result depends on
the number of threads. `offload` applies them; they are not part of the public interface.
"""

from pumice.torch.kernels.cross_entropy import Head, head_cross_entropy, head_gradients
from pumice.torch.kernels.delta import causal_conv, delta_rule
from pumice.torch.kernels.modules import patches
from pumice.torch.kernels.rowwise import rms_norm, swiglu

__all__ = [
    "Head",
    "causal_conv",
    "delta_rule",
    "head_cross_entropy",
    "head_gradients",
    "patches",
    "rms_norm",
    "swiglu",
]

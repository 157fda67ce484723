"""The depths at which boards have streamed weights, and those at which they have hung."""

from pumice.host.types import Precision

HANGING_DEPTHS = (2016, 3008, 4000)
"""kenedii/rk3588-pytorch reports these with 64 kernels, and that multiples of 512 always work."""

_OTHER_DEPTHS = {
    # mtx512/rk3588-npu's tests have 384 and 768, and happyme531/rknpu2_matmul_open has 1280.
    Precision.FLOAT16: (384, 768, 1280),
    # mtx512's tests have 544, and ork-driver timed 1792.
    Precision.INT8: (544, 1792),
    # rknpu2_matmul_open timed these.
    Precision.INT4: (1088, 1472, 1888),
}


def has_streamed(precision: Precision, depth: int) -> bool:
    """Whether a source reports a task of this type and depth whose weights outgrew their banks."""
    return depth % 512 == 0 or depth in _OTHER_DEPTHS.get(precision, ())

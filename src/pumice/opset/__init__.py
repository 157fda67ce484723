"""The only place where ops are defined: each is a subclass of `Op`, and a function that traces it.

Importing this package registers them all.
"""

from pumice.opset import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    bypass,
    convolution,
    curves,
    expansions,
    experts,
    fusions,
    handover,
    hybrid,
    logic,
    moves,
    norms,
    pooling,
    product,
    quantized,
    reductions,
    resizing,
    scalars,
    stages,
    views,
)

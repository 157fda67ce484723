"""ONNX's operators, each as a short function over pumice's ops. Importing this lists them all."""

from pumice.onnx.operators import (  # noqa: F401
    activations,
    arithmetic,
    images,
    indexing,
    norms,
    products,
    quantized,
    reductions,
    resizing,
    shapes,
)

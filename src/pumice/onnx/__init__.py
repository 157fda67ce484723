"""Runs ONNX models, with a session that stands in for ONNX Runtime's. It needs the extra "onnx"."""

from pumice.onnx.feeds import NodeArg
from pumice.onnx.session import InferenceSession, ModelMetadata

__all__ = ["InferenceSession", "ModelMetadata", "NodeArg"]

"""Runs ONNX models, with a session that stands in for ONNX Runtime's. It needs the extra "onnx"."""

from pumice.onnx.session import InferenceSession, ModelMetadata, NodeArg

__all__ = ["InferenceSession", "ModelMetadata", "NodeArg"]

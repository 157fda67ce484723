"""Hugging Face language models on the NPU, from their own folders and without PyTorch."""

from pumice.llm.generation import Answer, Generation, Token
from pumice.llm.model import Model, load

__all__ = ["Answer", "Generation", "Model", "Token", "load"]

"""Hugging Face language models on the NPU, from their own folders and without PyTorch."""

from pumice.llm.generation import Generation, Token
from pumice.llm.model import Model, load

__all__ = ["Generation", "Model", "Token", "load"]

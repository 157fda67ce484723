"""Graphs of tensors: what an op is, how nodes are made and replaced, and how NumPy runs them."""

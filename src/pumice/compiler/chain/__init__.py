"""Chains: nodes that run back to back on the NPU, with no CPU work between them."""

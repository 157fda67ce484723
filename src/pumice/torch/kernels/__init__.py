"""The parts of a training step that stay on the CPU, as C kernels with gradients.

They take CPU tensors of float32, bfloat16 or float16, and compute in float32. No result depends on
the number of threads. `offload` applies them; they are not part of the public interface.
"""

"""One core of the NPU, which knows a program only by its bytes."""

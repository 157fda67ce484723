"""Bindings of the C library: its kernels, its thread pool and its step executor."""

"""Builders of the register programs that the compiler emits."""

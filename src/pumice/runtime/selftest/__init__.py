"""Checks each family of programs on a board, and remembers what the compiler may use there."""

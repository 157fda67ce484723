"""Runs other people's recorded programs, on the emulator or on a board."""

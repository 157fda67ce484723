"""Devices, and what lives on them: weights, arrays, caches and compiled functions."""

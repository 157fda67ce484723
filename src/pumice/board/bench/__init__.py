"""Measures a device, with every result checked."""

"""Computes many sequences at once. The scheduler plans each step, and the runner carries it out."""

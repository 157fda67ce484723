"""The files of a model's folder, read and checked: weights, adapters and settings."""

"""Folders that another tool has quantised, as their `quantization_config` says.

All of them store a matrix as codes, with a scale and perhaps a zero point for each group of codes.
`matrix.py` has that common form, `methods.py` finds it in each tool's tensors, and `checkpoint.py`
gives the result to the rest of pumice.
"""

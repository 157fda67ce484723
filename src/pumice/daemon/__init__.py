"""`pumice daemon`: one process that drives the NPU for many."""

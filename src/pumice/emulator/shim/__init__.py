"""The other end of csrc/shim: it serves a machine's device nodes to other processes."""

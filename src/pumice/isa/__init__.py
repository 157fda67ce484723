"""The NPU's instruction set: registers, tasks, their encoding, hazards and trace files."""

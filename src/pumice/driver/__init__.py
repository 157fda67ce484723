"""The two Linux drivers of the NPU, behind one interface."""

"""The planner for convolutions, whose images stay on the NPU as cubes from layer to layer."""

"""The layers from which architectures are built, and the loader that gives them their tensors."""

"""Pack files: a safetensors container with checksums, and packed weights in it."""

"""From a traced graph to a program: place, fuse, tile, lay out memory, emit tasks."""

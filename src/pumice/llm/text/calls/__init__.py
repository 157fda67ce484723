"""Tool calls: the forms in which models write them, reading them, and holding a model to them."""

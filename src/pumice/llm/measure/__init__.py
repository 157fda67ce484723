"""A model's quality and speed, measured or predicted, for `verify`, `bench` and `plan`."""

"""A model's packed matrices: in a pack of the user's, or in the automatic cache."""

"""Rounds a language model's matrices by what its activations show. It knows no architecture."""

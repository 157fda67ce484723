"""The hazards, as small named predicates. `pumice.isa.verifier` applies them."""

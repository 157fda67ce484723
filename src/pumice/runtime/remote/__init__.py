"""The client of `pumice daemon`, and the protocol that the two share."""

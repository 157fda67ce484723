"""`pumice serve`: OpenAI's HTTP API before one model. The routes are public; this code is not."""

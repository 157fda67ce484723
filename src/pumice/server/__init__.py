"""`pumice serve`: models behind the HTTP APIs of OpenAI and Ollama. Only the routes are public."""

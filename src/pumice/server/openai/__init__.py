"""The routes under /v1: each body becomes a neutral request, and its answer OpenAI's JSON."""

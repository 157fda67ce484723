"""The routes under /api, as docs/api.md and api/types.go of ollama/ollama describe them."""

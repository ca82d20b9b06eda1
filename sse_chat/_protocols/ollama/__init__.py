"""The Ollama /api/chat protocol."""

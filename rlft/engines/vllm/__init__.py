"""vLLM inside a training process, and what it shares with the server."""

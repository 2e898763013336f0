"""All that touches vLLM, inside a training process or as a server."""

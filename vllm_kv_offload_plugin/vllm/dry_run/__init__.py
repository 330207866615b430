"""Runs vLLM's start as far as its plan of the KV cache, with no weights and no GPU."""

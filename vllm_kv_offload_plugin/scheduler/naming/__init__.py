"""Makes keys cover the weights, adapters and media, where vLLM goes by their names."""

"""A deterministic simulation of the connector inside vLLM. See docs/reliability.md."""

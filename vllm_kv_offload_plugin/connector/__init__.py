"""The connector: its hooks, its two halves, and what it knows of vLLM."""

from .vllm.registration import register

__all__ = ["register"]

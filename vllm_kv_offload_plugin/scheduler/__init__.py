"""The half in the scheduler's process. It decides, never blocks, and imports no vLLM."""

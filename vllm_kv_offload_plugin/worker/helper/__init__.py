"""Runs a tier's jobs in a process of its own, whose threads don't share the model's GIL."""

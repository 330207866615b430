"""Traces, the sizes of models, and replays through the code that an engine runs."""

"""Decisions: what is in RAM, what a request can resume from, and what makes room.

No torch, vLLM, threads, clock or I/O, so the engine and the tests run the same code.
"""

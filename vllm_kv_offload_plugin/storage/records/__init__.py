"""Finds, reads and writes the records of one request, between a pool and any tier."""

"""The half in each worker. It moves that rank's bytes, and decides nothing."""

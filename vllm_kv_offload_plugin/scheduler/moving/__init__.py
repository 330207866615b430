"""The one class that runs transfers, and those that choose which to start."""

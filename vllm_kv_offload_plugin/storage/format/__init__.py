"""The stored format, in every version: what records are called, and what they hold."""

"""Turns an hour and the wait for a first token, with the time that a GPU would take."""

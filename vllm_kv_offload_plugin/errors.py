class UsageError(Exception):
    """Bad input. The message names the cause and the fix, and is all that the user sees."""

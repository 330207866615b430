"""Does what the operator asks of a running engine: erase, pin, and fill RAM from the tiers."""

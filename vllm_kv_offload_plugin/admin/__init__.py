"""What the commands do for an operator: check a start, look after tiers, measure the hardware."""

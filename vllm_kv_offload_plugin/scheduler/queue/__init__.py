"""A request until it has device blocks: what it can hit, and when it may start."""

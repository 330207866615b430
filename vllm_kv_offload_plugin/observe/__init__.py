"""Miss reasons, counters, events and traces, as plain data. Nothing is decided by them."""

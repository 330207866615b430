"""What the past, and clients' hints, say about the requests to come."""

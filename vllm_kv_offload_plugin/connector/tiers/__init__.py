"""Storage tiers, as both halves of the connector use them."""

"""The prefix tree, and what decides which of its runs is evicted."""

"""The cache on this machine's disk."""

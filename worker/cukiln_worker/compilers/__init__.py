"""Each stage of a compile. Workers and a client's fallback run the same code."""

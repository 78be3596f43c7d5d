"""The HTTP API, single flight, the stores and the accounting."""

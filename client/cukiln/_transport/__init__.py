"""Speaks to the server."""

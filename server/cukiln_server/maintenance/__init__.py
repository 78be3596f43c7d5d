"""Purging and verifying."""

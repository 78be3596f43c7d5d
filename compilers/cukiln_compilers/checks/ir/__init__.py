"""Reads cuda-tile's final IR for the ladder, and writes the ladder's asserts into it."""

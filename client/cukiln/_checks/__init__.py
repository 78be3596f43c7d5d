"""Bounds checks for users: declaring them, explaining them, and verifying them at launch."""

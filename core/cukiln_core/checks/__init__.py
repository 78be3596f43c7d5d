"""Bounds checks as values: what a kernel asks for, what the ladder found, what a launch owes."""

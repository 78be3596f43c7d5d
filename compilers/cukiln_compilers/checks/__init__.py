"""Bounds checks: their terms and reports, the ladder that places them, and its walk of the IR."""

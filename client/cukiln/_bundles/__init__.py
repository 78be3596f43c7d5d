"""Bundles: their format, and how they are recorded, imported and read in place."""

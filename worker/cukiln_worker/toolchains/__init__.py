"""The compilers that a worker holds beside those of its own environment."""

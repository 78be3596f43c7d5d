"""NVIDIA's assembler for Tile IR."""

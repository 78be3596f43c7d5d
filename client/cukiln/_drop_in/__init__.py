"""`cukiln-tileiras`: a drop-in for NVIDIA's assembler, for any Tile IR frontend."""

"""cuTile Python's frontend. Only `adapter` imports cuda-tile."""

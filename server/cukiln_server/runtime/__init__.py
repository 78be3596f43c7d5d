"""The processes and connections of `cukiln serve`."""

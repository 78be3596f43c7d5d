"""What `cukiln run` says of its program: while it waits, and when it has ended."""

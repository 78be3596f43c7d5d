"""The load check: a worker with a GPU shows each new cubin to the driver before publishing it."""

"""The adapter: every use of cuda-tile's private API is in this folder.

`cuda.tile._compile` takes longer to import than a cache hit takes in all, so only `frontend`
imports it, and only a miss imports `frontend`.
"""

# First, so that under `cukiln run` no module of ours is half imported when the hook goes in.
import cuda.tile  # noqa: F401

"""cuTile Python: its frontend on a worker, and its hook in a program. `adapter` calls cuda-tile."""

from enum import StrEnum

from cukiln_core.log import know_framework

know_framework("cuda", frontend="cuda.tile.")


class CutileReason(StrEnum):
    # The client's own frontend ran. The cubin is still shared.
    NO_SOURCE = "source not found"
    UNSENDABLE_VALUE = "value that cannot be sent"
    UNSENDABLE_FUNCTION = "function that cannot be sent"
    NAMESPACE_AS_VALUE = "module or class used as a value"
    IMPURE_STATIC = "static expression not provably pure"
    PRINTS_FUNCTION = "may print a function"
    PATCHED_FRONTEND = "cuda.tile is patched"
    OTHER_FRONTEND = "no worker has this frontend"
    OTHER_ROUNDING = "worker rounds differently"
    WANTS_DUMPS = "IR or bytecode wanted"
    UNKNOWN_FRONTEND = "unknown cuda-tile"
    # The client's own assembler ran too.
    FOREIGN_CALL = "foreign call"

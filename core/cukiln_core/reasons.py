"""Why a compile left the fast path. Statistics count by these, so the set is small and fixed."""

from enum import StrEnum


class Reason(StrEnum):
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
    # A worker compiled it, and nothing was stored.
    CLOCK = "depends on the clock"
    # The client's own assembler or NVRTC ran.
    FOREIGN_CALL = "foreign call"
    OWN_FILES = "includes that cannot travel"
    COMPILER_VARIABLE = "compiler variable set"
    PRELOADED_LIBRARY = "library preloaded"
    PICKING_SCRIPT = "tileiras picks its toolchain"
    UNKNOWN_FLAG = "flag not understood"
    NOT_INSTALLED = "cuKiln not installed"
    # Triton's own stages ran.
    NO_TRITON = "no worker has this Triton"
    UNKNOWN_TRITON = "unknown Triton"
    OTHER_BACK_END = "another Triton back end"
    PATCHED_TRITON = "Triton is patched"
    TRITON_SETTING = "Triton setting not shared"
    # A worker made the PTX, and the client assembled it.
    OWN_PTXAS = "Triton uses another ptxas"
    # Faults of the cache, which strict mode raises.
    NO_SERVER = "no server"
    SERVER_AWAY = "server away"
    SERVER_SLOW = "server too slow"
    BAD_REPLY = "bad reply"
    QUEUE_TOO_LONG = "queue too long"
    NO_WORKER = "no worker"
    REFUSED = "request refused"
    OTHER_USERS_SERVER = "another user's server"
    WORKER_FAILED = "worker failed"
    OTHER_PROTOCOL = "another protocol version"
    LOCAL_CACHE = "local cache unusable"
    UNKNOWN_FRONTEND = "unknown cuda-tile"
    INTERNAL_ERROR = "error in cuKiln"
    # A fault that the server works around, so strict mode only warns.
    SHARED_CACHE = "shared cache unusable"


LEFT_TO_TRITON = frozenset(
    {
        *(Reason.NO_TRITON, Reason.UNKNOWN_TRITON, Reason.OTHER_BACK_END),
        *(Reason.PATCHED_TRITON, Reason.TRITON_SETTING),
    }
)

"""Every environment variable that tileiras, ptxas and NVRTC read, by what cuKiln does about it.

The names come from tracing `getenv` during compiles, and from its call sites in the binaries.
A test traces the installed compilers, and fails if one reads a variable that is not here.
Another release may read others, so a name of their kind is looked for in the compiler's files.
"""

import functools
import os

# They choose the companions of tileiras, whose content is in the key. The first that is set wins.
TOOLKIT_ROOTS = ("CUDA_ROOT", "CUDA_HOME", "CUDA_PATH")

# Every run of NVRTC gets these values. Debug info names PWD, and the driver's cache could be stale.
NVRTC_OVERRIDES = {"CUDA_CACHE_DISABLE": "1", "PWD": "/proc/self/cwd"}

HARMLESS = (
    *("HOME", "PATH", "TEMP", "TEMPDIR", "TMP", "TMPDIR"),
    # How much runs at once, and with which instructions of the CPU.
    *("LIBNVVM_DISABLE_CONCURRENT_API", "MAKEFLAGS", "OPENSSL_ia32cap"),
    *("NVRTC_DISABLE_CONCURRENT_NVVM", "NVRTC_INTERNAL_GLOBAL_LOCK"),
    # Precompiled headers, which no shared compile uses.
    *("NVRTC_DISABLE_PCH", "NVRTC_PCH_HEAP_SIZE"),
    # How messages look at a terminal, and after a crash.
    *("COLUMNS", "EDG_COLORS", "GCC_COLORS", "NOCOLOR", "TERM"),
    *("LLVM_DISABLE_SYMBOLIZATION", "LLVM_ENABLE_SYMBOLIZER_MARKUP", "LLVM_SYMBOLIZER_PATH"),
    # LLVM reads these and does not use them for a GPU.
    *("AS_SECURE_LOG_FILE", "LLVM_IGNORED_ENV_VAR", "bar"),
)

# Each of these may change the output or the log of both compilers, and no worker has it.
_SHARED_BY_BOTH = (
    *("CAN_FINALIZE_DEBUG", "FINALIZER_CUBIE", "FINALIZER_USE_LEGACY_ELF_BUILDER"),
    *("LLVM_OVERRIDE_PRODUCER", "NVVM_IR_VER_CHK", "NV_NVVM_VERSION"),
)
NOT_KEYED = {
    "assembler": (*_SHARED_BY_BOTH, "SYM64_THRESHOLD", "TILEIRAS_NVJITLINK_TRACE"),
    "nvrtc": (*_SHARED_BY_BOTH, "EDG_BASE", "USR_INCLUDE"),
}

_KNOWN = frozenset({*HARMLESS, *NOT_KEYED["assembler"], *NOT_KEYED["nvrtc"]})
_OF_A_COMPILER = (
    *("CICC", "CUBI", "EDG_", "FINALIZE", "JITLINK", "KNOB", "LLVM", "MLIR", "NVRTC", "NVVM"),
    *("OCG", "PTX", "SASS", "TILEIR", "TILE_IR"),
)
_OF_A_FRONTEND = ("CUKILN_", "CUTILE_", "CUDA_TILE_", "TRITON_")
_SYSTEM_PRELOADS = "/etc/ld.so.preload"


def unknown_variables() -> list[str]:
    """Names the set variables that sound like a compiler's, and that no traced release reads."""
    return [*unknown_among(tuple(os.environ))]


@functools.lru_cache(maxsize=1)
def unknown_among(names: tuple[str, ...]) -> list[str]:
    text = " ".join(names).upper()
    words = [word for word in _OF_A_COMPILER if word in text]
    suspects = {name for word in words for name in names if word in name.upper()} - _KNOWN
    return sorted(name for name in suspects if not name.startswith(_OF_A_FRONTEND))


def is_named_in(variable: str, files: list[str]) -> bool:
    """Says whether any of these files holds a variable's name.

    A program that reads a variable holds its name. This reads all of the files.
    """
    import mmap

    for path in filter(os.path.getsize, files):
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
            if content.find(os.fsencode(variable) + b"\0") >= 0:
                return True
    return False


def preloaded_obstacle(symbols: bytes) -> str | None:
    """Names a preloaded library that may change what a compiler with these symbols makes."""
    variables = (os.environ.get(name, "") for name in ("LD_PRELOAD", "LD_LIBRARY_PATH"))
    return _preloaded_obstacle(symbols, *variables)


@functools.lru_cache(maxsize=16)
def _preloaded_obstacle(symbols: bytes, preloads: str, library_path: str) -> str | None:
    if os.access(_SYSTEM_PRELOADS, os.R_OK):
        with open(_SYSTEM_PRELOADS, errors="surrogateescape") as file:
            preloads += " " + " ".join(line.partition("#")[0] for line in file)
    if not preloads:
        return None
    from cukiln_compilers.interposers import replaced_function

    return replaced_function(symbols, preloads, library_path)

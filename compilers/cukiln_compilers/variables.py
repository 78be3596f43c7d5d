"""Every environment variable that tileiras, ptxas and NVRTC read, by what cuKiln does about it.

The names come from tracing `getenv` during compiles, and from its call sites in the binaries.
A test traces the installed compilers, and fails if one reads a variable that is not here.
Another release may read others, so a name of their kind is looked for in the compiler's files.
"""

import os
import re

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

# Each may change the output or the log, and no worker has it.
_SHARED_BY_BOTH = (
    *("CAN_FINALIZE_DEBUG", "FINALIZER_CUBIE", "FINALIZER_USE_LEGACY_ELF_BUILDER"),
    *("LLVM_OVERRIDE_PRODUCER", "NVVM_IR_VER_CHK", "NV_NVVM_VERSION"),
)
NOT_KEYED = {
    "assembler": (*_SHARED_BY_BOTH, "SYM64_THRESHOLD", "TILEIRAS_NVJITLINK_TRACE"),
    "nvrtc": (*_SHARED_BY_BOTH, "EDG_BASE", "USR_INCLUDE"),
}

_KNOWN = frozenset({*HARMLESS, *NOT_KEYED["assembler"], *NOT_KEYED["nvrtc"]})
_OF_A_COMPILER = re.compile(
    "CICC|CUBI|EDG_|FINALIZE|JITLINK|KNOB|LLVM|MLIR|NVRTC|NVVM|OCG|PTX|SASS|TILE_?IR", re.IGNORECASE
)
_OF_A_FRONTEND = ("CUKILN_", "CUTILE_", "CUDA_TILE_", "TRITON_")


def unknown_variables() -> list[str]:
    """Those that are set, that no traced release reads, and that sound like a compiler's."""
    names = filter(_OF_A_COMPILER.search, [*os.environ])
    return sorted(n for n in names if n not in _KNOWN and not n.startswith(_OF_A_FRONTEND))


def is_named_in(variable: str, files: list[str]) -> bool:
    """A program that reads a variable holds its name. This reads all of the files."""
    import mmap

    for path in filter(os.path.getsize, files):
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
            if content.find(os.fsencode(variable) + b"\0") >= 0:
                return True
    return False

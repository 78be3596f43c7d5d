"""The environment variables that nvcc, gcc, clang and their tools read, by what is done about each.

The names come from tracing `getenv`, and from the compilers' manuals.
"""

import functools
from collections.abc import Mapping

from cukiln_compilers.cc import CcReason
from cukiln_compilers.cc.command import Command
from cukiln_compilers.files import stamp_of, status
from cukiln_compilers.variables import NOT_KEYED, is_named_in, preloaded_obstacle, unknown_among
from cukiln_core.errors import CannotCache

# These change only how messages look, so they count only for a compile that has some.
OF_MESSAGES = (
    *("LANG", "LANGUAGE", "LC_ALL", "LC_CTYPE", "LC_MESSAGES"),
    *("GCC_COLORS", "GCC_URLS", "TERM_URLS", "COLLECT_NO_DEMANGLE"),
)
_LIBRARY_PATHS = ("LIBRARY_PATH", "LD_LIBRARY_PATH", "LD_RUN_PATH")
_UNKEYED = (
    *("GCC_EXEC_PREFIX", "GCC_ROOT", "G++_ROOT", "BINUTILS_ROOT", "COMPILER_PATH", "LPATH"),
    *("DEPENDENCIES_OUTPUT", "SUNPRO_DEPENDENCIES", "GCC_COMPARE_DEBUG", "GNUTARGET"),
    *("GCC_EXTRA_DIAGNOSTIC_OUTPUT", "LDEMULATION", "LLVM_OVERRIDE_PRODUCER"),
    *("CCC_OVERRIDE_OPTIONS", "CC_LOG_DIAGNOSTICS", "CC_PRINT_HEADERS", "CC_PRINT_OPTIONS"),
    *("CC_PRINT_PROC_STAT", "FORCE_CLANG_DIAGNOSTICS_CRASH", "CLANG_NO_DEFAULT_CONFIG"),
)
# nvcc.profile adds to these, and does not replace them.
_UNKEYED_FOR_NVCC = (
    *("INCLUDES", "SYSTEM_INCLUDES", "CUDAFE_FLAGS", "NVVM_FLAGS", "OCG_FLAGS", "PTXAS_FLAGS"),
    *("LLVMC_FLAGS", "LLVMDIS_FLAGS", "NVASM_FLAGS", "NVDISASM_FLAGS", "NVLINK_FLAGS"),
    *("CICC_PATH", "NVVMIR_LIBRARY_DIR", "compiler-bindir", *NOT_KEYED["nvrtc"]),
)


def add_variables(command: Command) -> None:
    """Adds those that act as flags. Raises CannotCache if one that no key can hold is set."""
    environment = command.call.environment
    unkeyed = (*_UNKEYED, *(_UNKEYED_FOR_NVCC if command.is_nvcc else ()))
    if name := next(filter(environment.__contains__, unkeyed), None):
        raise CannotCache(CcReason.VARIABLE, name)
    if library := preloaded_obstacle(b""):  # the helper has its callers' LD_PRELOAD
        raise CannotCache(CcReason.VARIABLE, library)
    for name in ("CPATH", "C_INCLUDE_PATH" if command.is_c else "CPLUS_INCLUDE_PATH"):
        for folder in _folders_in(environment, name):
            command.add_include_folder(f"{name}=", folder)
    library_folders = _folders_in(environment, "LIBRARY_PATH")
    if any(status(command.call.absolute(f"{folder}/specs")) for folder in library_folders):
        raise CannotCache(CcReason.VARIABLE, "LIBRARY_PATH leads to a specs file")
    if command.links:
        for name in _LIBRARY_PATHS if command.links_a_program else _LIBRARY_PATHS[:1]:
            for folder in _folders_in(environment, name):
                command.add(f"{name}=", folder)
                command.library_folders.append(folder)
        if "LD_RUN_PATH" in environment:
            command.add(f"LD_RUN_PATH={environment['LD_RUN_PATH']}")


def require_no_unknown_variable(environment: Mapping[str, str], files: list[str]) -> None:
    """Raises CannotCache if a variable that sounds like a compiler's is set, and nvcc names it.

    Another release of nvcc may read a variable that the traced one does not.
    """
    for name in unknown_among(tuple(environment)):
        if _is_read(name, tuple(files), tuple(map(stamp_of, files))):
            raise CannotCache(CcReason.VARIABLE, name)


@functools.lru_cache(64)
def _is_read(name: str, files: tuple[str, ...], _stamps: object) -> bool:
    return is_named_in(name, [*files])


def _folders_in(environment: Mapping[str, str], name: str) -> list[str]:
    """Splits a search path. An empty element stands for the working directory."""
    given = environment.get(name)
    return [folder or "." for folder in given.split(":")] if given else []

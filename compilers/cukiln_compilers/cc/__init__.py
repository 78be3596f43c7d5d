"""nvcc, gcc and clang, which programs start as commands.

A shim stands in for the compiler and starts the launcher. The launcher hands the call to the
helper, a process that outlives it, and runs the real compiler when the helper asks.
"""

from enum import StrEnum


class CcReason(StrEnum):
    NOT_ONE_COMPILE = "a link, or other work than one compile"
    UNKNOWN_FLAG = "compiler flag not on the allow-list"
    UNKNOWN_COMPILER = "compiler wrapped or unknown"
    VARIABLE = "variable of nvcc, gcc or clang set"
    CLOCK = "source reads the clock"
    UNTRACKED_INPUT = "source reads what cannot be tracked"
    UNUSUAL_FILE = "input or output is no ordinary file"
    FILE_CHANGED = "file changed during the compile"
    FAILED = "compiler failed"
    NOT_UPLOADED = "compiled here, with no right to upload"

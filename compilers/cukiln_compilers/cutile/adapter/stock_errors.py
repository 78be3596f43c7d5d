"""The exceptions that cuda-tile raises when its assembler fails."""

from collections.abc import Mapping

from cuda.tile import TileCompilerExecutionError, TileCompilerTimeoutError

from cukiln_core.mode import Debug
from cukiln_core.replies import Failure
from cukiln_core.requests import Assembly


def stock_error(
    failure: Failure,
    assembly: Assembly,
    assembler_version: str | None,
    timeout: float | None,
    real_paths: Mapping[str, str],
) -> Exception:
    """`real_paths` gives the user's path for each name that the bytecode's debug info uses."""
    from cuda.tile._compile import _parse_tileir_stderr

    level = 0 if isinstance(assembly.mode, Debug) else assembly.mode.level
    flags = " ".join(assembly._replace(host="").flags).replace(f"--opt-level {level}", f"-O{level}")
    error: Exception
    if failure.kind == "timeout":
        # Programs and tests match on this text, so it is cuda-tile's to the letter.
        message = (
            f"`tileiras` compiler exceeded timeout {timeout}s. "
            "Using a smaller tile size may reduce compilation time."
        )
        error = TileCompilerTimeoutError(message, flags, assembler_version)
    else:
        log = failure.log
        for name, path in real_paths.items():
            log = log.replace(_quoted(name), f'"{path}"')
        message, place = _parse_tileir_stderr(log)
        error = TileCompilerExecutionError(
            failure.exit_code, message, place, flags, assembler_version
        )
    return error


def _quoted(path: str) -> str:
    """As MLIR prints a string: hex escapes for the quote and for all but printable ASCII."""
    plain = set(range(32, 127)) - {ord('"')}
    escaped = (chr(b) if b in plain else f"\\{b:02X}" for b in path.replace("\\", "\\\\").encode())
    return f'"{"".join(escaped)}"'

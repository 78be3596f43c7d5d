"""The exceptions that cuda-tile raises when its assembler fails."""

from collections.abc import Mapping

from cuda.tile import TileCompilerExecutionError, TileCompilerTimeoutError

from cukiln_compilers.tileiras.assemble import with_real_paths
from cukiln_compilers.tileiras.request import flags_of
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
    """Gives the exception that cuda-tile would have raised for this failure.

    `real_paths` gives the user's path for each name that the bytecode's debug info uses.
    """
    from cuda.tile._compile import _parse_tileir_stderr

    level = 0 if isinstance(assembly.mode, Debug) else assembly.mode.level
    flags = " ".join(flags_of(assembly._replace(host="")))
    flags = flags.replace(f"--opt-level {level}", f"-O{level}")
    error: Exception
    if failure.kind == "timeout":
        # Programs and tests match on this text, so it is cuda-tile's to the letter.
        message = (
            f"`tileiras` compiler exceeded timeout {timeout}s. "
            "Using a smaller tile size may reduce compilation time."
        )
        error = TileCompilerTimeoutError(message, flags, assembler_version)
    else:
        message, place = _parse_tileir_stderr(with_real_paths(failure.log, real_paths))
        error = TileCompilerExecutionError(
            failure.exit_code, message, place, flags, assembler_version
        )
    return error

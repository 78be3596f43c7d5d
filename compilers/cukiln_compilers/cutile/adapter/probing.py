"""Asks an assembler what it can do, beside this cuda-tile."""

from cukiln_compilers.cutile.adapter import versions
from cukiln_compilers.tileiras.assemble import PROBE_SECONDS, assemble_unchecked, describe_assembler
from cukiln_compilers.toolkit import Toolkit
from cukiln_core.errors import ConfigurationError
from cukiln_core.replies import Failure
from cukiln_core.toolchains import Toolchain
from cukiln_core.values import Json


def require_sound() -> None:
    if reason := versions.why_unsupported():
        raise ConfigurationError(reason)
    from cukiln_compilers.cutile.adapter.encodings import encoding_mismatches

    if mismatches := encoding_mismatches():
        raise ConfigurationError(f"this cuda-tile encodes Tile IR wrongly: {'; '.join(mismatches)}")


def offered_frontend() -> str:
    """Gives the version that a worker offers, which is marked if its cuda-tile is edited.

    No client asks for an edited one, so such a worker gets their bytecode instead.
    """
    from cukiln_compilers.cutile.adapter.patches import find_patches

    return versions.frontend_version() + ("+edited" if find_patches() else "")


def describe_toolchain(toolkit: Toolkit, identity: str) -> Toolchain:
    """Raises Failure if the assembler does not work."""
    compilers = {"frontend": versions.frontend_version(), "assembler": identity}
    return Toolchain(compilers, **describe_assembler(toolkit) | describe_frontend(toolkit))


def describe_frontend(toolkit: Toolkit) -> dict[str, Json]:
    """Gives the frontend's members of a Toolchain."""
    return {
        "python": versions.python_version(),
        "bytecode_version": _newest_bytecode_version(toolkit),
        "checks_version": versions.checks_version(),
    }


def _newest_bytecode_version(toolkit: Toolkit) -> str:
    # cuda-tile's own method, so that both arrive at one version.
    for version, empty_module in versions.empty_modules():
        try:
            assemble_unchecked(toolkit, empty_module, ["--gpu-name", "sm_120"], PROBE_SECONDS)
        except Failure as failure:
            if (failure.exit_code or 0) <= 0:  # killed or timed out, which is no answer
                raise
            last_failure = failure
        else:
            return version
    raise last_failure

"""Builds the request for one compile, from what Triton hands to its first stage."""

import os
import re
from typing import Any, NamedTuple

import triton
from triton._C.libtriton import get_cache_invalidating_env_vars, getenv_bool, ir
from triton.backends.nvidia import compiler

from cukiln_compilers.files import status
from cukiln_compilers.paths import FileNames
from cukiln_compilers.triton import TritonReason, install, variables
from cukiln_compilers.triton.locations import has_unnamed_places, shows_the_text, with_renamed_files
from cukiln_compilers.triton.lowering import WARP_SIZE, looks_at_files
from cukiln_compilers.triton.patches import find_patches, variables_named_in_the_back_end
from cukiln_compilers.triton.request import PTXAS_OPTIONS_PATTERN, TritonRequest
from cukiln_compilers.variables import preloaded_obstacle
from cukiln_core.errors import CannotCache
from cukiln_core.mode import CodegenMode, Debug, Optimized
from cukiln_core.requests import Assembly
from cukiln_core.values import Json, has_surrogates

_PACKAGE = os.path.dirname(triton.__file__)


class Call(NamedTuple):
    """What `triton.compile` is about to do."""

    backend: Any
    options: Any
    language: Any
    stages: list[str]
    module: Any
    hook: object  # our own `add_stages`


def capture(call: Call, names: FileNames) -> TritonRequest:
    """It names no compiler yet. Raises CannotCache."""
    if patch := next(find_patches(call.backend, call.hook), None):
        raise CannotCache(TritonReason.PATCHED_TRITON, patch)
    keyed, target = keyed_variables(), call.backend.target
    if not isinstance(call.module, ir.module):
        raise CannotCache(TritonReason.TRITON_SETTING, "it starts from LLVM IR or PTX")
    if (call.options.arch, target.warp_size) != (f"sm{target.arch}", WARP_SIZE):
        raise CannotCache(TritonReason.TRITON_SETTING, "the architecture is overridden")
    options, stages = _options(call.options), call.stages
    ptxas = compiler.get_ptxas(target.arch)
    if not _is_the_wheels(ptxas.path, _usual_ptxas(target.arch)):
        # Its version is all that the earlier stages take from it.
        version = compiler.get_ptx_version_from_options(call.options, target.arch)
        options, stages = options | {"ptx_version": version}, stages[:-1]
    elif f"release {ptxas.version}" not in compiler.get_ptxas_version(target.arch):
        raise CannotCache(TritonReason.PATCHED_TRITON, "the version of ptxas")
    files, needs_files = {}, "cubin" in stages and looks_at_files(target.arch)

    def rename(path: str) -> str:
        if (name := names.name(path)) == path and needs_files and (found := status(path)):
            files[name] = [max(1, int(found.st_mtime)), max(1, found.st_size)]
        return name

    text = with_renamed_files(str(call.module), rename)
    has_lines = not triton.knobs.compilation.disable_line_info
    shows_every_place = getenv_bool("DISABLE_LLVM_OPT", False)
    if shows_every_place and has_unnamed_places(text) and has_lines:
        raise CannotCache(TritonReason.TRITON_SETTING, "DISABLE_LLVM_OPT is set, and it has a loop")
    if has_surrogates([*files]):
        raise CannotCache(TritonReason.TRITON_SETTING, "the name of a file is not UTF-8")
    assembly = Assembly("", f"sm_{target.arch}", current_mode(), False)
    return TritonRequest(assembly, call.language.name.lower(), stages, text, options, keyed, files)


def require_true_places(request: TritonRequest, ptx: str) -> None:
    """Raises CannotCache if the PTX has a line number that is not the kernel's own."""
    if shows_the_text(ptx, request.ir):
        raise CannotCache(
            TritonReason.TRITON_SETTING, "its line info needs more than the IR's text"
        )


def keyed_variables() -> dict[str, str]:
    """Raises CannotCache if anything else is set that the stages obey."""
    knobs, listed = triton.knobs, dict(get_cache_invalidating_env_vars())
    others = [*(listed.keys() - variables.KEYED), *filter(os.environ.get, variables.LOCAL)]
    others += filter(os.environ.__contains__, variables_named_in_the_back_end() - variables.KEYED)
    for group, names in variables.LOCAL_KNOBS.items():
        others += (name for name in names if getattr(getattr(knobs, group), name))
    # A knob that is set in Python need not have reached the environment.
    for name, knob in (
        ("TRITON_DISABLE_LINE_INFO", knobs.compilation.disable_line_info),
        ("DISABLE_PTXAS_OPT", knobs.nvidia.disable_ptxas_opt),
    ):
        others += [name] if bool(knob) != getenv_bool(name, False) else []
    if others:
        raise CannotCache(TritonReason.TRITON_SETTING, f"{min(others)} is set")
    if library := preloaded_obstacle(install.LIBRARY_SYMBOLS):
        raise CannotCache(TritonReason.TRITON_SETTING, library)
    return {name: os.environ[name] for name in variables.KEYED if name in os.environ}


def current_mode() -> CodegenMode:
    has_lines = not triton.knobs.compilation.disable_line_info
    if triton.knobs.nvidia.disable_ptxas_opt:
        return Debug() if has_lines else Optimized(0, False)
    return Optimized(3, has_lines)


def _options(parsed: Any) -> dict[str, Json]:
    options = dict(vars(parsed))
    libraries = dict(options.pop("extern_libs"))
    if libraries.keys() != {"libdevice"} or not _is_the_wheels(
        libraries["libdevice"], install.LIBDEVICE
    ):
        raise CannotCache(TritonReason.TRITON_SETTING, "extern_libs")
    for name, value in options.items():
        is_texts = type(value) in (list, tuple) and all(type(each) is str for each in value)
        names_a_file = value and name in ("ir_override", "instrumentation_mode")
        if names_a_file or not (is_texts or value is None or type(value) in (bool, int, str)):
            raise CannotCache(TritonReason.TRITON_SETTING, name)
        options[name] = list(value) if is_texts else value
    if not re.fullmatch(PTXAS_OPTIONS_PATTERN, options["ptx_options"] or ""):
        raise CannotCache(TritonReason.TRITON_SETTING, "ptx_options")
    return options


def _usual_ptxas(capability: int) -> str:
    """The one that a worker chooses."""
    first_with_newer = 90 if triton.__version__.startswith("3.9.") else 100
    return install.ASSEMBLERS[capability >= first_with_newer]


def _is_the_wheels(path: str, name: str) -> bool:
    return os.path.realpath(path) == os.path.realpath(os.path.join(_PACKAGE, name))

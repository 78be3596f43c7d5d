"""Builds the request for one compile: first all that its stages obey, and then its IR."""

import os
import re
from typing import Any, NamedTuple

import triton
from triton._C.libtriton import get_cache_invalidating_env_vars, getenv_bool, ir
from triton.backends.nvidia import compiler

from cukiln_compilers.files import status
from cukiln_compilers.framework import Cache, OwnCompiler, Selection, Selector
from cukiln_compilers.inductor.file_names import name_on_any_device
from cukiln_compilers.paths import FileNames
from cukiln_compilers.toolkit import Toolkit
from cukiln_compilers.triton import TritonReason, install, variables
from cukiln_compilers.triton.compiler import TRITON
from cukiln_compilers.triton.install import Imported
from cukiln_compilers.triton.locations import has_unnamed_places, shows_the_text, with_renamed_files
from cukiln_compilers.triton.lowering import WARP_SIZE, looks_at_files
from cukiln_compilers.triton.patches import find_patches, variables_named_in_the_back_end
from cukiln_compilers.triton.request import PTXAS, PTXAS_OPTIONS_PATTERN, TritonRequest
from cukiln_compilers.variables import preloaded_obstacle
from cukiln_core.errors import CannotCache
from cukiln_core.mode import CodegenMode, Debug, Optimized
from cukiln_core.requests import Assembly
from cukiln_core.values import Json, has_surrogates

_PACKAGE = os.path.dirname(triton.__file__)
_ELF_START = b"\x7fELF"


class Hooked(NamedTuple):
    """This process's Triton, and the cache that it is hooked to."""

    cache: Cache
    imported: Imported
    add_stages: object  # our own

    @property
    def selector(self) -> Selector:
        return Selector(
            TRITON,
            toolkit=self.imported.toolkit,
            mode_variables=variables.MODE_VARIABLES,
            unloaded_files=self.imported.unloaded_files,
        )

    def require_unpatched(self, backend: Any) -> None:
        if patch := next(find_patches(backend, self.add_stages), None):
            raise CannotCache(TritonReason.PATCHED_TRITON, patch)

    def require_imported(self, own: OwnCompiler | None) -> OwnCompiler:
        """Raises CannotCache unless these files are those that were imported."""
        if not (own and own.fingerprint == self.imported.fingerprint):
            raise CannotCache(
                TritonReason.PATCHED_TRITON, "its files have changed since its import"
            )
        return own

    def hashed(self, path: str) -> OwnCompiler:
        """Names a file that is not the wheel's by its content. Raises CannotCache."""
        path = os.path.realpath(path)
        if not os.path.isfile(path):
            raise CannotCache(TritonReason.TRITON_SETTING, f"{path} is not a file")
        own = self.cache.own(Selector(TRITON, toolkit=Toolkit(path, [path])))
        assert own
        return own


class BackEnd:
    """All that decides one compile's stages, except for their input."""

    def __init__(self, hooked: Hooked, backend: Any, options: Any) -> None:
        """Reads the settings. Raises CannotCache if no key can hold one of them."""
        hooked.require_unpatched(backend)
        self.variables, self.capability = keyed_variables(), backend.target.arch
        if (options.arch, backend.target.warp_size) != (f"sm{self.capability}", WARP_SIZE):
            raise CannotCache(TritonReason.TRITON_SETTING, "the architecture is overridden")
        self._hooked, self.selector = hooked, hooked.selector
        self.assembly = Assembly("", f"sm_{self.capability}", current_mode(), False)
        self.options = keyed_options(options)
        self._own: list[tuple[str, OwnCompiler]] = []

        self.libraries: dict[str, str] = dict(options.extern_libs)
        is_the_wheels = _is_the_wheels(self.libraries["libdevice"], install.LIBDEVICE)
        self.has_own_libraries = len(self.libraries) > 1 or not is_the_wheels
        if self.has_own_libraries:
            self._own += [
                (f"library {n}", hooked.hashed(path)) for n, path in self.libraries.items()
            ]

        ptxas = compiler.get_ptxas(self.capability)
        program, usual = os.path.basename(ptxas.path), _usual_ptxas(self.capability)
        # From CUDA 13 on, ptxas writes the name by which it was called into the cubin.
        is_usual = program == os.path.basename(usual) and _is_the_wheels(ptxas.path, usual)
        self.has_own_ptxas = not is_usual
        # A script could run any ptxas, so only the PTX can be keyed.
        self.can_key_ptxas = not self.has_own_ptxas or is_a_binary(ptxas.path)
        if self.has_own_ptxas:
            # Its version is all that the earlier stages take from it.
            version = compiler.get_ptx_version_from_options(options, self.capability)
            self.options["ptx_version"] = version
            self._own += (
                [(PTXAS + program, hooked.hashed(ptxas.path))] if self.can_key_ptxas else []
            )
        elif f"release {ptxas.version}" not in compiler.get_ptxas_version(self.capability):
            raise CannotCache(TritonReason.PATCHED_TRITON, "the version of ptxas")
        self.own_files = tuple((name, own.identity) for name, own in self._own)

    def identity_in(self, selection: Selection) -> str:
        """Raises CannotCache unless the selected files are those that were imported."""
        self._hooked.require_imported(selection.own)
        return selection.identity

    def require_unchanged_files(self) -> None:
        if not all(own.is_unchanged() for _, own in self._own):
            raise CannotCache(TritonReason.TRITON_SETTING, "ptxas or a library has changed")

    def request(
        self, language: Any, stages: list[str], module: Any, files: "FileNamer"
    ) -> TritonRequest:
        """Makes a request that names no compiler yet. Raises CannotCache."""
        if not isinstance(module, ir.module):
            raise CannotCache(TritonReason.TRITON_SETTING, "it starts from LLVM IR or PTX")
        named: set[str] = set()

        def rename(path: str) -> str:
            named.add(name := files.name(path))
            return name

        text = files.with_renamed_modules(with_renamed_files(str(module), rename))
        has_lines = not triton.knobs.compilation.disable_line_info
        shows_every_place = getenv_bool("DISABLE_LLVM_OPT", False)
        if shows_every_place and has_unnamed_places(text) and has_lines:
            raise CannotCache(
                TritonReason.TRITON_SETTING, "DISABLE_LLVM_OPT is set, and it has a loop"
            )
        real = {name: found for name, found in files.real().items() if name in named}
        settings = self.options, self.variables, real, self.own_files
        return TritonRequest(self.assembly, language.name.lower(), stages, text, *settings)


class FileNamer:
    """Names the source files of one compile."""

    def __init__(self, names: FileNames, capability: int) -> None:
        self._names, self._needs_stamps = names, looks_at_files(capability)
        self._by_path: dict[str, str] = {}
        self._modules: dict[str, str] = {}  # the new name of each of Inductor's

    @property
    def count(self) -> int:
        return len(self._by_path)

    def name(self, path: str) -> str:
        if path not in self._by_path:
            name = self._names.name(path)
            if name == os.path.basename(path) and (shared := name_on_any_device(path)) != name:
                self._modules[name.removesuffix(".py")] = shared.removesuffix(".py")
                name = shared
            self._by_path[path] = name
        return self._by_path[path]

    def with_renamed_modules(self, ir: str) -> str:
        """Gives Inductor's modules their shared names in the IR.

        The symbol of a function that a kernel calls holds the name of its module.
        """
        for own, shared in self._modules.items():
            ir = ir.replace(own, shared)
        return ir

    def real(self) -> dict[str, list[int]]:
        """Gives the time and size of each file that keeps its path, if ptxas would note them."""
        stamps = {
            name: [max(1, int(found.st_mtime)), max(1, found.st_size)]
            for path, name in self._by_path.items()
            if name == path and self._needs_stamps and (found := status(path))
        }
        if has_surrogates([*stamps]):
            raise CannotCache(TritonReason.TRITON_SETTING, "the name of a file is not UTF-8")
        return stamps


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


def keyed_options(parsed: Any) -> dict[str, Json]:
    options = dict(vars(parsed))
    del options["extern_libs"]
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
    """Gives the one that a worker chooses."""
    first_with_newer = 90 if triton.__version__.startswith("3.9.") else 100
    return install.ASSEMBLERS[capability >= first_with_newer]


def _is_the_wheels(path: str, name: str) -> bool:
    wheels = os.path.join(_PACKAGE, name)
    return path == wheels or os.path.realpath(path) == os.path.realpath(wheels)


def is_a_binary(program: str) -> bool:
    """Says whether a path leads to an ELF file.

    A bare name is none, since Triton would leave it to `PATH`.
    """
    if os.sep not in program:
        return False
    with open(program, "rb") as file:
        return file.read(len(_ELF_START)) == _ELF_START

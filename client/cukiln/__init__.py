"""The client of cuKiln, a compile server with a shared cache for GPU kernels.

It serves cuTile, Triton, torch.compile, Helion, NVRTC, nvcc, gcc and clang. Start a program with
`cukiln run`, or call `install` before it compiles anything. `Client` compiles without a launch,
and `checked` adds bounds checks to a cuTile kernel.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cukiln._checks import checked, explain, launch
    from cukiln._client import Client
    from cukiln._install import install, uninstall
    from cukiln._result import CompileResult
    from cukiln_compilers.checks.ir.bounded import bounded
    from cukiln_compilers.checks.report import CheckReport
    from cukiln_compilers.cutile.hints import SMHints
    from cukiln_compilers.nvrtc.options import NvrtcOptions
    from cukiln_compilers.options import CompileOptions
    from cukiln_core.errors import BoundsError, CacheError, ConfigurationError, Error, NvrtcError
    from cukiln_core.mode import CodegenMode, Debug, Optimized

__all__ = [
    "BoundsError",
    "CacheError",
    "CheckReport",
    "Client",
    "CodegenMode",
    "CompileOptions",
    "CompileResult",
    "ConfigurationError",
    "Debug",
    "Error",
    "NvrtcError",
    "NvrtcOptions",
    "Optimized",
    "SMHints",
    "bounded",
    "checked",
    "explain",
    "install",
    "launch",
    "uninstall",
]

# Imported on first use: `cukiln run` loads this package into every Python child, GPU or not.
_HOMES = {
    "cukiln._checks": ("checked", "explain", "launch"),
    "cukiln_compilers.checks.report": ("CheckReport",),
    "cukiln_compilers.cutile.hints": ("SMHints",),
    "cukiln_compilers.checks.ir.bounded": ("bounded",),
    "cukiln._client": ("Client",),
    "cukiln._install": ("install", "uninstall"),
    "cukiln_compilers.nvrtc.options": ("NvrtcOptions",),
    "cukiln_compilers.options": ("CompileOptions",),
    "cukiln._result": ("CompileResult",),
    "cukiln_core.errors": (
        "BoundsError",
        "CacheError",
        "ConfigurationError",
        "Error",
        "NvrtcError",
    ),
    "cukiln_core.mode": ("CodegenMode", "Debug", "Optimized"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(home), name)
                return globals()[name]
        raise AttributeError(f"module 'cukiln' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__

"""cuKiln's client: compiles cuTile kernels through a shared cache."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cukiln._client import Client
    from cukiln._hook import install, uninstall
    from cukiln._options import CompileOptions
    from cukiln._result import CompileResult
    from cukiln_core.errors import CacheError, ConfigurationError, Error
    from cukiln_core.mode import CodegenMode, Debug, Optimized

__all__ = [
    "CacheError",
    "Client",
    "CodegenMode",
    "CompileOptions",
    "CompileResult",
    "ConfigurationError",
    "Debug",
    "Error",
    "Optimized",
    "install",
    "uninstall",
]

# Imported on first use: `cukiln run` loads this package into every Python child, GPU or not.
_HOMES = {
    "cukiln._client": ("Client",),
    "cukiln._hook": ("install", "uninstall"),
    "cukiln._options": ("CompileOptions",),
    "cukiln._result": ("CompileResult",),
    "cukiln_core.errors": ("CacheError", "ConfigurationError", "Error"),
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

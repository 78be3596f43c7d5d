"""Hooks the frameworks that CUKILN_FRONTENDS chooses."""

import os
import sys
from importlib.util import find_spec

from cukiln._hooks import cutile
from cukiln._options import CompileOptions, validated_options
from cukiln._run_log import RUN_LOG_VARIABLE
from cukiln._settings import Settings, read_settings

# Set by `install`, for the processes in which torch.compile has its kernels compiled.
_PARENTS_URL_VARIABLE = "_CUKILN_PARENTS_URL"
_BOOTSTRAP = os.path.join(os.path.dirname(os.path.dirname(__file__)), "_bootstrap")
_TRITON_HOOK = "cukiln._hooks.triton"

_has_chosen = False  # whether the program itself has called `install` or `uninstall`


def install(url: str | None = None, options: CompileOptions | None = None) -> None:
    """From now on cuda-tile and Triton compile through cuKiln. `options` are for cuda-tile.

    A second call replaces the first. Kernels that are already loaded stay as they are.
    """
    settings, options = read_settings(url), validated_options(options)
    has_triton = settings.hooks("triton") and _is_installed("triton")
    _unhook_triton()
    if settings.hooks("cutile") and (not has_triton or _is_installed("cuda", "cuda.tile")):
        cutile.install(settings, options)
    else:
        cutile.uninstall()
    if has_triton:
        _hook_triton(settings)
        os.environ[_PARENTS_URL_VARIABLE] = settings.url or "off"
        if _BOOTSTRAP not in sys.path:
            sys.path.insert(1, _BOOTSTRAP)  # before any other sitecustomize


def uninstall() -> None:
    """Gives cuda-tile and Triton their own compilers back, except for checked kernels."""
    _unhook_triton()
    cutile.uninstall()


def install_on_import(frontend: str) -> None:
    """In a process that `cukiln run` began, or one whose parent has called `install`."""
    parents_url = os.environ.get(_PARENTS_URL_VARIABLE)
    if frontend == "triton":
        if not _has_chosen and (settings := read_settings(parents_url)).hooks(frontend):
            _hook_triton(settings)
    elif _is_under_run() or not parents_url:
        settings = read_settings()
        if settings.hooks(frontend):
            cutile.install(settings, CompileOptions())


def _hook_triton(settings: Settings) -> None:
    from cukiln._hooks import triton

    triton.install(settings)


def _unhook_triton() -> None:
    global _has_chosen
    _has_chosen = True
    if hook := sys.modules.get(_TRITON_HOOK):
        hook.uninstall()
        os.environ.pop(_PARENTS_URL_VARIABLE, None)
        if _BOOTSTRAP in sys.path and not _is_under_run():
            sys.path.remove(_BOOTSTRAP)


def _is_under_run() -> bool:
    return RUN_LOG_VARIABLE in os.environ


def _is_installed(*packages: str) -> bool:
    return all(sys.modules.get(name) or find_spec(name) for name in packages)

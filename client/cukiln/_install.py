"""Hooks the frameworks that CUKILN_FRONTENDS chooses, each when the program imports it."""

import atexit
import contextlib
import functools
import os
import sys
from importlib.util import find_spec

from cukiln._boundary import Boundary
from cukiln._settings import RUN_LOG_VARIABLE, read_settings
from cukiln_compilers import HOOKED, Framework, after_import
from cukiln_compilers.options import CompileOptions, validated_options

# Set by `install`, for the processes in which a framework has its kernels compiled.
_PARENTS_URL_VARIABLE = "_CUKILN_PARENTS_URL"
_BOOTSTRAP = os.path.join(os.path.dirname(__file__), "_bootstrap")

_undo = contextlib.ExitStack()
_boundary: Boundary | None = None  # the hooks share it, and so one wait budget and one warning
_has_chosen = False  # whether the program itself has called `install` or `uninstall`


def install(url: str | None = None, options: CompileOptions | None = None) -> None:
    """From now on cuda-tile, Triton, torch.compile, nvcc, gcc and clang compile through cuKiln.

    `options` are for cuda-tile. A second call replaces the first. Kernels that are already loaded
    stay as they are.
    """
    settings, options = read_settings(url), validated_options(options)
    uninstall()
    _undo.callback((boundary := Boundary(settings)).close)
    for framework in settings.with_shims():
        _use_shims(framework, settings.url)
    frameworks = [framework for framework in HOOKED if settings.hooks(framework.folder)]
    for framework in frameworks:
        attach = functools.partial(_attach, framework, boundary, options)
        _undo.callback(after_import(framework.hooks, attach))
    if any(each.compiles_in_children and _is_installed(each.hooks) for each in frameworks):
        _reach_children(settings.url)


def uninstall() -> None:
    """Gives the frameworks their own compilers back, except for checked kernels."""
    global _has_chosen
    _has_chosen = True
    _undo.close()


def install_on_import(framework: Framework) -> None:
    """Hooks it in a process that `cukiln run` began, or whose parent has called `install`."""
    global _boundary
    parents_url = os.environ.get(_PARENTS_URL_VARIABLE)
    is_wanted = framework.compiles_in_children or RUN_LOG_VARIABLE in os.environ or not parents_url
    if _has_chosen or not is_wanted:
        return
    settings = read_settings(parents_url if framework.compiles_in_children else None)
    if not settings.hooks(framework.folder):
        return
    # The program may have set a variable since it imported another framework.
    if not _boundary or _boundary.settings._replace(started_at=settings.started_at) != settings:
        _boundary = Boundary(settings)
        _undo.callback(_boundary.close)
    _attach(framework, _boundary, CompileOptions())


def _attach(framework: Framework, boundary: Boundary, options: CompileOptions) -> None:
    framework.load("hook").attach(boundary, options, _undo)


def _use_shims(framework: Framework, url: str | None) -> None:
    from cukiln._usage import name_of_main

    shims = _undo.enter_context(contextlib.ExitStack())
    atexit.register(shims.close)  # which waits for the last uploads
    _undo.callback(atexit.unregister, shims.close)
    variables = shims.enter_context(
        framework.load("owner").shim_environment(name_of_main(), url or "off")
    )
    for name, text in variables.items():
        _undo.callback(_restore_variable, name, text, os.environ.get(name))
        os.environ[name] = text


def _restore_variable(name: str, ours: str, earlier: str | None) -> None:
    """Puts a variable back, unless the program has changed it since.

    A shim that stays in it then runs the real compiler.
    """
    if os.environ.get(name) == ours:
        del os.environ[name]
        os.environ.update({} if earlier is None else {name: earlier})


def _reach_children(url: str | None) -> None:
    """Has a framework's child processes hook it too. Their PYTHONPATH is made from `sys.path`."""
    os.environ[_PARENTS_URL_VARIABLE] = url or "off"
    _undo.callback(os.environ.pop, _PARENTS_URL_VARIABLE, None)
    if _BOOTSTRAP not in sys.path:
        sys.path.insert(1, _BOOTSTRAP)  # before any other sitecustomize
        _undo.callback(_leave_path)


def _leave_path() -> None:
    if _BOOTSTRAP in sys.path:
        sys.path.remove(_BOOTSTRAP)


def _is_installed(module: str) -> bool:
    package = module.partition(".")[0]  # to find a module, Python would import its package
    return bool(sys.modules.get(package) or find_spec(package))

"""Works out what a tuner's launch would compile for each config, without compiling or launching."""

import copy
from typing import Any, NamedTuple

import triton
from triton.runtime import driver
from triton.runtime.autotuner import Heuristics

from cukiln_compilers.triton.patches import FOLDER
from cukiln_compilers.triton.purity import require_pure

# The tuner of flash-linear-attention replaces Triton's two hooks with ones that do the same.
_SAME_HOOKS_MODULE = "fla.ops.utils.cache"


class Specialization(NamedTuple):
    """What a launch hands to `triton.compile`."""

    source: Any
    backend: Any
    options: Any
    kernel: Any  # None unless this process has compiled it already
    named: dict[str, Any]  # the launch's keywords, with those of the config and the heuristics


class Launch(NamedTuple):
    """The launch that made a tuner sweep."""

    tuner: Any
    args: tuple[Any, ...]
    meta: dict[str, Any]
    wrapper: Any  # what the program has put around the tuner's `_bench`, if anything

    @property
    def name(self) -> str:
        return str(self.tuner.base_fn.__name__)

    @property
    def target(self) -> str:
        return f"sm_{driver.active.get_current_target().arch}"

    @property
    def around_timer(self) -> list[Any]:
        """Gives the program's functions through which each timing passes.

        They may check its output.
        """
        return [each for each in (self.tuner._do_bench, self.wrapper) if each]

    def by_name(self, named: dict[str, Any]) -> dict[str, Any]:
        """Gives the launch's positional arguments under their names, with `named` added."""
        return dict(zip(self.tuner.arg_names, self.args, strict=False)) | named

    def is_known(self) -> bool:
        """Says whether only Triton's own code lies between the tuner and the kernel."""
        layers = self._layers()
        is_kernel = isinstance(layers[-1], triton.JITFunction)
        return is_kernel and all(is_tritons(layer.run) for layer in layers)

    def has_hook(self, config: Any) -> bool:
        """Says whether a hook of the program's runs first, and so may change what is compiled."""
        are_tritons = all(
            is_tritons(hook) or getattr(hook, "__module__", None) == _SAME_HOOKS_MODULE
            for hook in (self.tuner.pre_hook, self.tuner.post_hook)
        )
        others = (
            config.pre_hook,
            self._layers()[-1].pre_run_hooks,
            triton.knobs.runtime.jit_cache_hook,
        )
        return any(others) or not are_tritons

    def run_once(self, config: Any) -> None:
        """Launches a config as the tuner does when it times it."""
        tuner, named = self.tuner, self.meta | config.all_kwargs()
        every_argument = self.by_name(named)
        tuner.pre_hook(every_argument)
        tuner.fn.run(*self.args, **named)
        tuner.post_hook(every_argument, exception=None)

    def specialize(self, config: Any) -> Specialization:
        """Works out what the launch would compile for a config.

        Of the program's code, only pure heuristics run. Raises what the launch would.
        """
        *heuristics, function = self._layers()
        named = self.meta | config.all_kwargs()
        for layer in heuristics:
            for name, heuristic in layer.values.items():
                require_pure(heuristic)
                named[name] = heuristic(self.by_name(named))
        device = driver.active.get_current_device()
        kernels, _, target, backend, binder = function.device_caches[device]
        found = []

        def note(key: str, signature: Any, _: int, constants: Any, *rest: Any) -> None:
            options, attributes, _warmup = rest
            source = function.ASTSource(function, signature, constants, attributes)
            found.append(Specialization(source, backend, options, kernels.get(key), named))

        # Triton's own `run` binds the arguments. It stops where the compile gives it no kernel.
        empty = copy.copy(function)
        empty.device_caches = {device: ({}, {}, target, backend, binder)}
        empty._do_compile = note
        empty.run(*self.args, **named)
        return found[0]

    def grid_of(self, specialization: Specialization) -> tuple[Any, ...]:
        function, grid = specialization.source.fn, specialization.named["grid"]
        if callable(grid):
            defaults = {each.name: each.default for each in function.params if each.has_default}
            given = self.by_name(specialization.named)
            grid = grid(defaults | {k: v for k, v in given.items() if k in function.arg_names})
        return tuple(grid)

    def _layers(self) -> list[Any]:
        layers = [self.tuner.fn]
        while isinstance(layers[-1], Heuristics):
            layers.append(layers[-1].fn)
        return layers


def is_tritons(function: Any, name: str | None = None) -> bool:
    """Says whether a function or its code is Triton's.

    Its file tells, since a wrapper copies names.
    """
    code = getattr(function, "__code__", function)
    is_in_triton = str(getattr(code, "co_filename", "")).startswith(FOLDER)
    return is_in_triton and name in (None, code.co_name)

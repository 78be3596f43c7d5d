"""Says what would save a run more time, and why it was served nothing."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from cukiln._cli.summary.events import Events, compiler_title
from cukiln._cli.summary.seconds import on_the_clock, waited_by_compiler
from cukiln._settings import Settings
from cukiln_compilers.all_compilers import BY_FOLDER
from cukiln_core.errors import Reason

_OLDEST_PYTHON = (3, 11)
_TORCH_COMPILE = "inductor"  # its route
# The keys of these two are the packages that `_bootstrap/sitecustomize.py` watches for.
_SERVED = {
    "cuda.tile": ("cuda-tile", "cutile"),
    "triton": ("Triton", "triton"),
    "torch": ("PyTorch", "inductor"),
    "helion": ("Helion", "helion"),
}
_NOT_SERVED = {
    "jax": ("JAX", "JAX_COMPILATION_CACHE_DIR"),
    "cupy": ("CuPy", "CUPY_CACHE_DIR"),
    "cutlass.cute": ("CuTe DSL", "CUTE_DSL_CACHE_DIR"),
}
_NOT_REACHED = (
    "cuKiln cannot reach a Python that has -I, -E or -S, a PYTHONPATH without ours, or another "
    "sitecustomize before ours; call cukiln.install() in such a program"
)
_NO_SHIM = "cuKiln cannot reach a C compiler that is named by its path; put cukiln-cc before it"
_UPLOAD_RIGHT = "a token from `cukiln token create NAME --upload`"
_UNSAVED = {
    "graphs": "--share-graphs would save a new machine this part of torch.compile",
    "tracing": "torch.compile's tracing of Python runs at every start, and no cache saves it",
    "frontend": f"Triton's frontend ran here; with {_UPLOAD_RIGHT}, new machines would skip it",
}
_ASK_THE_DOCTOR = {Reason.SERVER_AWAY, Reason.NO_WORKER, Reason.OTHER_USERS_SERVER}


class Finding(NamedTuple):
    seconds: float | None  # of the wait that it concerns, if that is known
    text: str


def advice_for(
    events: Events, settings: Settings, has_failed: bool, with_details: bool
) -> list[Finding]:
    """Gives the slowest first. Only the detail of a fault may quote a log, and so source."""
    faults = {why: f" ({text})" if with_details else "" for why, text in events.faults.items()}
    found = [*_of_reasons(events, settings, faults), *_of_sweeps(events)]
    found += _of_packages(events, settings)
    found += (Finding(unsaved_seconds(events, cause), _UNSAVED[cause]) for cause in events.unsaved)
    if not (events.compiles or _too_old(events)):
        found += (
            Finding(None, text) for text in _why_nothing(events, settings, faults, has_failed)
        )
    return slowest_first(found)


def slowest_first(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda each: (each.seconds is None, -(each.seconds or 0)))


def unsaved_seconds(events: Events, cause: str) -> float:
    """Gives the most that any one process has spent on this cause.

    The ranks of a job compile side by side, so their times do not add up.
    """
    seconds = max(events.unsaved.get(cause, {}).values(), default=0)
    if seconds and cause == "graphs":  # a new machine gets their kernels without the flag
        own = waited_by_compiler(events).get(compiler_title(_TORCH_COMPILE), 0)
        seconds = min(seconds, max(0, own - unsaved_seconds(events, "tracing")))
    return round(seconds, 3)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _of_reasons(events: Events, settings: Settings, faults: dict[str, str]) -> Iterator[Finding]:
    groups = defaultdict(list)
    for each in events.compiles:
        groups[each.reason].append(each)
    lacks_upload = {why for each in BY_FOLDER.values() for why in each.reasons_without_upload}
    for reason, group in groups.items():
        if not reason:
            continue
        text = f"{len(group)} left the fast path: {reason}{faults.get(reason, '')}"
        if reason in lacks_upload or reason == Reason.NO_WORKER:
            remedy = _UPLOAD_RIGHT if settings.uploads else "unsetting CUKILN_UPLOAD"
            text += f"; {remedy} would share them"
        elif reason in _ASK_THE_DOCTOR:
            text += "; try `cukiln doctor`"
        yield Finding(round(on_the_clock(group), 3), text)


def _of_sweeps(events: Events) -> Iterator[Finding]:
    by_reason = defaultdict(list)
    for each in events.sweeps.values():
        if each.outcome in ("off", "not_recorded"):
            by_reason[each.reason].append(each)
    for reason, group in by_reason.items():
        timing = on_the_clock([*group, *events.compiles]) - on_the_clock(events.compiles)
        sweeps, seconds = counted(len(group), "sweep"), round(max(0, timing), 3)
        if reason:
            yield Finding(seconds, f"{sweeps} not shared: {reason}")
        else:
            yield Finding(seconds, f"--share-tuning would save later runs the timing of {sweeps}")


def _of_packages(events: Events, settings: Settings) -> Iterator[Finding]:
    for package, (name, variable) in _NOT_SERVED.items():
        if package in events.loaded:
            yield Finding(None, f"cuKiln does not serve {name}; keep its own cache, in {variable}")
    for version, names in _too_old(events).items():
        text = f"Python {version} imported {' and '.join(names)}, and was not served"
        yield Finding(None, f"{text}; cuKiln needs Python {'.'.join(map(str, _OLDEST_PYTHON))}")
    if "helion" in events.loaded and settings.tuning == "off":
        yield Finding(None, "--share-tuning would save later runs Helion's searches")


def _too_old(events: Events) -> dict[str, list[str]]:
    found = defaultdict(list)
    for package, (name, _) in _SERVED.items():
        for version in events.loaded.get(package, ()):
            if version < _OLDEST_PYTHON:
                found[".".join(map(str, version))].append(name)
    return found


def _why_nothing(
    events: Events, settings: Settings, faults: dict[str, str], has_failed: bool
) -> Iterator[str]:
    loaded = [_SERVED[package] for package in _SERVED if package in events.loaded]
    routes = {span.route for span in (*events.spans, *events.open_spans.values())}
    if faults:
        yield from (reason + detail for reason, detail in faults.items())
    elif off := [name for name, folder in loaded if not settings.hooks(folder)]:
        yield f"CUKILN_FRONTENDS leaves out {' and '.join(off)}, which the program imported"
    elif routes and (has_failed or _TORCH_COMPILE not in routes):
        yield "the program failed or was stopped before it had got a kernel"
    elif routes and "graphs" not in events.unsaved:
        yield "torch.compile asked for no kernel: PyTorch's own cache had them, or it needed none"
    elif routes:
        yield "torch.compile asked for no kernel, and its graphs are shared only with a flag"
    elif loaded:
        names = " and ".join(name for name, _ in loaded)
        yield f"the program imported {names}, and asked cuKiln for no kernel"
    elif not events.loaded:
        yield "no process was seen to import cuda-tile, Triton or PyTorch, or to call a C compiler"
        yield _NOT_REACHED
        yield _NO_SHIM if settings.hooks("cc") else "CUKILN_FRONTENDS leaves out cc"

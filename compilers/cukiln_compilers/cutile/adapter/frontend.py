"""Runs cuda-tile's real frontend on snapshots, and names files as the caller says."""

import contextlib
import dataclasses
import inspect
import os
from collections.abc import Callable, Iterator
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

from cuda.tile import _compile, _ir2bytecode
from cuda.tile._ir import ops
from cuda.tile._passes import ast2hir, hir2ir

from cukiln_compilers.checks.ir.apply import add_checks
from cukiln_compilers.checks.ir.bounded import LADDER_IS_RUNNING
from cukiln_compilers.checks.ir.findings import BOUNDED_FILE
from cukiln_compilers.checks.ir.parameters import Parameters
from cukiln_compilers.cutile.adapter import versions
from cukiln_compilers.cutile.adapter.calls import SWITCHES, KernelCall
from cukiln_compilers.cutile.adapter.definitions import split_lines
from cukiln_compilers.cutile.adapter.snapshot import (
    NoSnapshot,
    Reach,
    Snapshot,
    Snapshots,
    unwrap,
)
from cukiln_compilers.cutile.adapter.stock import call_compile_tile
from cukiln_compilers.paths import FileNames
from cukiln_core.mode import CodegenMode, Debug, debug_info_of
from cukiln_core.values import Json

_stock_lower = ast2hir.get_function_hir.__wrapped__
_StockDebugAttrMap = _ir2bytecode.DebugAttrMap
_stock_linkage_name = _ir2bytecode.create_synthetic_linkage_name
_stock_get_bytecode = _compile._get_bytecode


class FrontendOutput(NamedTuple):
    bytecode: bytes
    symbols: list[str]
    # What foreign calls add to the assembler's flags. They name files of this machine.
    link_flags: list[str]
    stock_result: Any
    findings: Json  # the ladder's, for each signature; None for an unchecked kernel
    project_bytecode: bytes | None  # with file names relative to the project, if those differ


def run_frontend(
    call: KernelCall,
    mode: CodegenMode,
    bytecode_version: str,
    names: FileNames | None = None,
    snapshots: Snapshots | None = None,
    keep_ir: bool = False,
) -> FrontendOutput:
    """Raises what cuda-tile raises. Errors name real paths: only debug info gets `names`."""
    link_flags: list[str] = []
    taken = snapshots or Snapshots()
    name_file, project_bytecode = names.name if names else str, None

    def lower(function: Any, mode: Any) -> Any:
        with contextlib.suppress(NoSnapshot):
            reach = Reach(function, mode.name)
            lowered = _lower_snapshot(unwrap(function), taken.of(reach), mode)
            taken.freeze(reach)
            return lowered
        return _stock_lower(function, mode)

    def name_any_file(path: str) -> str:
        # Wherever cuKiln is installed, and whatever the path map says.
        return "cukiln/bounded.py" if path == BOUNDED_FILE else name_file(path)

    def debug_attributes(table: Any, symbol: str, anonymize: bool) -> Any:
        return _StockDebugAttrMap(_RenamingTable(table, name_any_file), symbol, anonymize)

    def linkage_name(function: Any) -> Any:
        name = name_any_file(function.filename)
        return _stock_linkage_name(dataclasses.replace(function, filename=name))

    def get_bytecode(*arguments: Any, **options: Any) -> Any:
        nonlocal name_file, project_bytecode
        options |= versions.bytecode_options(debug_info_of(mode))
        written = _stock_get_bytecode(*arguments, **options)
        if names and names.has_project_names:  # from the IR that is kept, so no code runs twice
            name_file = names.project_name
            project_bytecode = bytes(_stock_get_bytecode(*arguments, **options).bytecode)
        link_flags.extend(f"--preview={feature}" for feature in written.preview_features)
        link_flags.extend(flag for path, _ in written.linker_inputs for flag in ("-l", str(path)))
        return written

    # Under cuda-tile's own lock, no other compile can see what is swapped.
    with (
        _compile._compiler_lock,
        swapped(ast2hir, get_function_hir=lower),
        swapped(hir2ir, get_function_hir=lower),
        swapped(
            _ir2bytecode, DebugAttrMap=debug_attributes, create_synthetic_linkage_name=linkage_name
        ),
        swapped(_compile, get_function_hir=lower, _get_bytecode=get_bytecode),
        _checking(call, mode) if call.policy else contextlib.nullcontext() as findings,
    ):
        result = _stock_compile(
            call, mode, bytecode_version, return_final_ir=True, return_cubin=False
        )
    if not (keep_ir or call.context.config.enable_crash_dump):
        result.final_ir = None
    symbols = [signature.symbol for signature in result.kernel_signatures]
    return FrontendOutput(
        bytes(result.bytecode), symbols, link_flags, result, findings, project_bytecode
    )


@contextlib.contextmanager
def _checking(call: KernelCall, mode: CodegenMode) -> Iterator[list[Json]]:
    """Makes the ladder cuda-tile's last pass. The list gets its findings for each signature."""
    versions.require_checks()
    findings: list[Json] = []
    latest: list[Parameters] = []
    create_parameters, transform = _compile._create_kernel_parameters, _compile._transform_ir

    def create_and_note(constraints: Any, annotations: Any, names: Any, context: Any) -> Any:
        made = create_parameters(constraints, annotations, names, context)
        flat = [variables for variables, _ in made.nonconstant_flat_vars]
        latest[:] = [Parameters(names, made.aggregate_vars, flat)]
        return made

    def transform_and_check(body: Any, *arguments: Any) -> Any:
        dataflow = transform(body, *arguments)
        assert call.policy
        found = add_checks(body, call.function.__name__, latest[0], call.policy, mode == Debug())
        findings.append(found.to_json())
        return dataflow

    swaps = {"_create_kernel_parameters": create_and_note, "_transform_ir": transform_and_check}
    running = LADDER_IS_RUNNING.set(True)
    try:
        with swapped(_compile, **swaps), loads_left_in_place():
            yield findings
    finally:
        LADDER_IS_RUNNING.reset(running)


@contextlib.contextmanager
def loads_left_in_place() -> Iterator[None]:
    """Keeps cuda-tile from hoisting loads.

    cuda-tile lifts an invariant load out of its loop, past the guard that makes it valid.
    """
    hoist, effect = _compile.hoist_loop_invariants, vars(ops.TileLoad)["has_observable_effect"]

    def hoist_all_but_loads(body: Any) -> None:
        ops.TileLoad.has_observable_effect = True
        try:
            hoist(body)
        finally:
            ops.TileLoad.has_observable_effect = effect

    with swapped(_compile, hoist_loop_invariants=hoist_all_but_loads):
        yield


@contextlib.contextmanager
def with_switches(switches: list[str]) -> Iterator[None]:
    """Has cuda-tile act as if these variables, and no others, had been set at its import."""
    with contextlib.ExitStack() as swaps:
        for module in (_compile, ops):
            copies = {name: name in switches for name in SWITCHES if hasattr(module, name)}
            swaps.enter_context(swapped(module, **copies))
        yield


def write_crash_dump(call: KernelCall, mode: CodegenMode, bytecode_version: str) -> None:
    """If crash dumps are on, has cuda-tile meet the assembler's failure, dump it and raise."""
    if call.context.config.enable_crash_dump:
        _stock_compile(call, mode, bytecode_version, return_cubin=True)


def _stock_compile(call: KernelCall, mode: CodegenMode, version: str, **wanted: bool) -> Any:
    entry_point = inspect.unwrap(_compile.compile_tile)
    return call_compile_tile(entry_point, call, mode, version, return_bytecode=True, **wanted)


def _lower_snapshot(function: FunctionType, snapshot: Snapshot, mode: Any) -> Any:
    """Runs cuda-tile's own first pass, with an `inspect` that answers from the snapshot.

    Neither linecache nor the disk is involved, so two files of one name cannot be confused.
    """
    if snapshot.lowered is None:
        from_snapshot = SimpleNamespace(
            findsource=lambda _: ([], snapshot.line - 1),
            getblock=lambda _: split_lines(snapshot.text),
            getfile=lambda _: snapshot.file,
            signature=lambda _: inspect.signature(function),
        )
        lower = FunctionType(_stock_lower.__code__, vars(ast2hir) | {"inspect": from_snapshot})
        frozen = SimpleNamespace(__builtins__={}, __globals__=snapshot.bindings, __closure__=None)
        snapshot.lowered = lower(frozen, mode)
    return snapshot.lowered


class _RenamingTable:
    """cuda-tile's table of debug attributes, with each file under its new name."""

    def __init__(self, table: Any, name_file: Callable[[str], str]) -> None:
        self._table = table
        self._name_file = name_file

    def file(self, name: str, folder: str) -> Any:
        folder, name = os.path.split(self._name_file(os.path.join(folder, name)))
        return self._table.file(name, folder)

    def loc(self, scope: Any, file: str, line: int, column: int) -> Any:
        return self._table.loc(scope, self._name_file(file), line, column)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._table, name)


@contextlib.contextmanager
def swapped(module: Any, **replacements: object) -> Iterator[None]:
    originals = {name: getattr(module, name) for name in replacements}
    vars(module).update(replacements)
    try:
        yield
    finally:
        vars(module).update(originals)

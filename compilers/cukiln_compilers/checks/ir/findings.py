"""Gives the ladder's verdicts and refusals their place in the user's source."""

import contextlib
from collections.abc import Iterator
from typing import Any, get_args

import cuda.tile as ct

from cukiln_compilers.checks.ir import bounded
from cukiln_compilers.checks.ladder.accesses import Refusal, Verdict
from cukiln_compilers.checks.report import AxisCheck, Placement
from cukiln_core.errors import BoundsError

BOUNDED_FILE = bounded.bounded.__code__.co_filename


class BoundsCompileError(BoundsError, ct.TileError):  # type: ignore[misc]
    """Also one of cuda-tile's errors, which print the offending line."""


class Rows:
    """One row for each axis of each access in the source, however often the IR copies it."""

    def __init__(self) -> None:
        self._rows: dict[tuple[Any, ...], AxisCheck] = {}

    def decided(self, op: Any, array: str, axis: int, verdict: Verdict) -> None:
        placement: Placement = "discharged"
        if verdict.rung in (5, None) and verdict.assertion:
            placement = "hoisted" if verdict.assertion.frame else "in_place"
        self._add(op, array, axis, verdict.rung, placement, verdict.why)

    def unchecked(self, op: Any, array: str, axis: int | None, why: str) -> None:
        self._add(op, array, axis, None, "unchecked", why)

    def all(self) -> tuple[AxisCheck, ...]:
        """Gives the rows in the order of the source, following calls."""
        return tuple(self._rows[key] for key in sorted(self._rows, key=lambda key: key[0]))

    def _add(
        self, op: Any, array: str, axis: int | None, rung: int | None, place: Placement, why: str
    ) -> None:
        loc = source_of(op.loc)
        caller = _call_path(loc)[0][0] if loc.call_site else None
        row = AxisCheck(loc.filename or "", loc.line, array, axis, rung, place, why, caller)
        key = _call_path(op.loc), op.op, array, axis
        self._rows[key] = max(self._rows.get(key, row), row, key=_cost)


def is_bounded(loc: Any) -> bool:
    return bool(loc.filename == BOUNDED_FILE)


def source_of(loc: Any) -> Any:
    return loc.call_site if is_bounded(loc) else loc


@contextlib.contextmanager
def refusing_at(loc: Any) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise BoundsCompileError(str(refusal), source_of(loc)) from None


def _call_path(loc: Any) -> tuple[tuple[int, ...], ...]:
    here = loc.line, loc.col, loc.last_line or 0, loc.end_col or 0
    return (*(_call_path(loc.call_site) if loc.call_site else ()), here)


def _cost(row: AxisCheck) -> tuple[int, int]:
    return get_args(Placement).index(row.placement), row.rung or 0

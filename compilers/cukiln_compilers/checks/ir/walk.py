"""Walks a kernel's final IR, asks the ladder about every access, and adds the asserts.

It runs after all of cuda-tile's passes, so that none of them can move an access past its assert.
"""

import itertools
from collections import ChainMap
from typing import Any

from cukiln_compilers.checks.goals import Goal, Loop
from cukiln_compilers.checks.ir.findings import Rows, is_bounded, refusing_at, source_of
from cukiln_compilers.checks.ir.values import CHOSEN_LATER, Values, is_slicing, type_of
from cukiln_compilers.checks.ir.writer import Site
from cukiln_compilers.checks.ladder.accesses import Access, Frame, Place
from cukiln_compilers.checks.ladder.hoisting import last_index
from cukiln_compilers.checks.ladder.rungs import Ladder
from cukiln_compilers.checks.terms import LOOP, OPAQUE, Term, apply, cast, constant, negation

_JUMPS = ("return", "break", "continue")


class Walk:
    def __init__(self, kernel: str, ladder: Ladder, values: Values, has_slices: bool) -> None:
        self._has_slices = has_slices
        self._kernel = kernel
        self._ladder = ladder
        self._values = values
        self._numbers = itertools.count()
        self.rows = Rows()

    def block(self, block: Any, place: Place) -> None:
        place = place._replace(blocks=(*place.blocks, next(self._numbers)))
        operations = []
        for op in block.detach_all():
            site = Site(block.ctx, self._values.visible)
            if op.op == "loop":
                self._loop(op, place, site)
            elif op.op == "ifelse":
                self._branches(op, place)
            else:
                self._access(op, place, site)
            self._values.read(op)
            operations += [*site.operations, op]
            if op.nested_blocks and _jump_out_of(op):
                place = _conditional(
                    place, "after a return, break or continue", *self._facts_after(op)
                )
        block.operations = operations

    def _nested(self, block: Any, place: Place, loop_variable: Term | None = None) -> None:
        outside = self._values.visible
        self._values.visible = ChainMap({}, *outside.maps)
        for position, parameter in enumerate(block.params):
            self._values.define(parameter, None if position else loop_variable)
        self.block(block, place)
        self._values.visible = outside

    def _loop(self, op: Any, place: Place, site: Site) -> None:
        if not op.is_for_loop:
            self._nested(op.body, _conditional(place, "in a while loop or an early return"))
            return
        variable = Term(LOOP, str(type_of(op.induction_var)), value=next(self._numbers))
        loop = Loop(variable, *map(self._values.term, (op.start, op.stop, op.step)))
        frame = Frame(loop, self._values.visible, site)
        place = place._replace(loops=(*place.loops, loop), frames=(*place.frames, frame))
        if any(_jump_out_of(inner) for inner in op.body[:-1]) or op.body[-1].op != "continue":
            place = _conditional(place, "its loop has a break, continue or return")
        self._nested(op.body, place, variable)

    def _branches(self, op: Any, place: Place) -> None:
        condition = self._values.term(op.cond)
        self._nested(op.then_block, _conditional(place, "inside an if", condition))
        self._nested(op.else_block, _conditional(place, "inside an if", negation(condition)))

    def _facts_after(self, op: Any) -> list[Term]:
        """Gives the conditions that hold after an `if`.

        A branch that always jumps away was not taken.
        """
        if op.op != "ifelse":
            return []
        condition = self._values.term(op.cond)
        not_taken = ((op.then_block, negation(condition)), (op.else_block, condition))
        return [fact for block, fact in not_taken if block[-1].op in _JUMPS]

    def _access(self, op: Any, place: Place, site: Site) -> None:
        values = self._values
        if op.op == "get_array_list_item":
            self.rows.unchecked(op, values.array_name(op.partition_view), 0, "an index into a list")
        elif op.memory_effect and hasattr(op, "pointer"):
            mask = "cuda-tile masks it" if op.mask is not None else "it has no mask"
            self.rows.unchecked(
                op, values.array_name(op.pointer), None, f"through pointers; {mask}"
            )
        elif op.memory_effect and hasattr(op, "view"):
            array = values.array_name(op.view)
            if (tiling := values.tiling(op.view)) is None:
                for axis in range(len(op.index)):
                    self.rows.unchecked(op, array, axis, "advanced indexing")
                return
            for position, axis_tiling in enumerate(tiling):
                self._axis(op, array, position, axis_tiling, place, site)
            base = values.producer(values.producer(op.view).tensor_view).base_ptr
            if is_slicing(values.producer(base)) or (self._has_slices and array == CHOSEN_LATER):
                self.rows.unchecked(op, array, None, "whether the slice lies inside its array")

    def _axis(
        self, op: Any, array: str, position: int, tiling: tuple[Any, ...], place: Place, site: Site
    ) -> None:
        extent, axis, size, step = tiling
        span = size if getattr(op, "inbounds", ()) and op.inbounds[position] else 1
        index = op.index[position]
        goal = Goal(_as_read(op, self._values.term(index)), self._values.term(extent), step, span)
        with refusing_at(op.loc):
            verdict = self._ladder.decide(Access(array, axis, goal, place, is_bounded(op.loc)))
        self.rows.decided(op, array, axis, verdict)
        if not verdict.assertion:
            return
        # Without line info a device assert prints no place, so the text must say it all.
        message = f"cuKiln: {self._kernel}: {array}, axis {axis}: tile index out of range"
        frame, condition = verdict.assertion
        if frame:
            frame.site.require(condition, message, source_of(op.loc))
        else:
            # From the very variables that the access reads, so that no term has to be right.
            tile, size_now = (Term(OPAQUE, str(type_of(v)), value=v.name) for v in (index, extent))
            site.hold(tile, index)
            site.hold(size_now, extent)
            wide, last = cast(_as_read(op, tile)), last_index(goal._replace(extent=size_now))
            in_range = apply("and", apply("le", constant(0), wide), apply("le", wide, last))
            site.require(in_range, message, source_of(op.loc))


def _as_read(op: Any, index: Term) -> Term:
    """Gives the index as the device reads it.

    An atomic's 64-bit index is cut to 32 bits only when the bytecode is written.
    """
    is_cut = op.op == "tile_atomic_red_view" and index.type.endswith("64")
    return cast(index, "i32") if is_cut else index


def _conditional(place: Place, why: str, *facts: Term) -> Place:
    return place._replace(facts=place.facts + facts, frames=(), conditional=why)


def _jump_out_of(op: Any, jumps: tuple[str, ...] = _JUMPS) -> bool:
    """Says whether a jump inside `op` leaves it for somewhere other than its end."""
    if op.op in jumps:
        return True
    jumps = ("return",) if op.op == "loop" else jumps
    return any(_jump_out_of(inner, jumps) for block in op.nested_blocks for inner in block)

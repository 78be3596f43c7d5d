"""Helion's tuner as a Compiler, which only clients run. Its entries are like Inductor's."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from cukiln_compilers.inductor.compiler import Inductor
from cukiln_compilers.inductor.request import InductorRequest
from cukiln_core.toolchains import Toolchain

if TYPE_CHECKING:
    from cukiln_compilers.diagnosis import Diagnosis, Farm


class HelionRequest(InductorRequest):
    @property
    def route(self) -> str:
        return "helion"


class Helion(Inductor):
    stage, route, program = "helion", "helion", "Helion's tuner"
    own_title = "Helion"
    request_type = HelionRequest
    name_in_misses = "Helion"
    why_unchangeable = "only the program can run Helion's tuner in another way"
    reasons = ()  # it has Inductor's
    reasons_outside_hit_rate = frozenset()

    def objection_to_bundle(self, toolchains: Sequence[Toolchain]) -> str | None:
        return None

    def diagnose_workers(self, farm: "Farm") -> "Iterator[Diagnosis]":
        yield from ()


COMPILER = HELION = Helion()

"""Helion's tuner as a Compiler, which only clients run. Its entries are like Inductor's."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from cukiln_compilers.inductor.compiler import Inductor
from cukiln_compilers.inductor.request import InductorRequest

if TYPE_CHECKING:
    from cukiln_compilers.diagnosis import Diagnosis, Farm


class HelionRequest(InductorRequest):
    @property
    def route(self) -> str:
        return "helion"


class Helion(Inductor):
    stage, route, program = "helion", "helion", "Helion's tuner"
    request_type = HelionRequest
    name_in_misses = "Helion"
    why_unchangeable = "only the program can run Helion's tuner in another way"
    reasons = ()  # it has Inductor's
    reasons_outside_hit_rate = frozenset()

    def diagnose_workers(self, farm: "Farm") -> "Iterator[Diagnosis]":
        yield from ()


COMPILER = HELION = Helion()

"""A request for a trace, a graph or a tuning result."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, Self

from cukiln_core.requests import Assembly, flat_json, from_flat_json
from cukiln_core.values import Json

ROUTE = "inductor"

Kind = Literal["trace", "graph", "tuning result"]

# The outputs of each kind's entry. A pickle is compressed, since most of it is repetitive text.
OUTPUTS: Mapping[Kind, tuple[str, ...]] = {
    "trace": ("pickle", "graphs"),
    "graph": ("pickle",),
    "tuning result": ("json",),
}


class InductorRequest(NamedTuple):
    """Graphs with dynamic shapes may share a key, and differ in the guards that their entries hold.

    A client that cannot use an entry asks again, with that entry among the `rejected`. So an entry
    never has to be replaced.
    """

    assembly: Assembly
    kernel: str  # the name of the compiled function, or of what is tuned
    kind: Kind
    subject: str  # the framework's own key, or a digest of what is tuned
    facts: Mapping[str, str]  # all else that decides the result, by its name in `why`
    rejected: Sequence[str] = ()

    @property
    def route(self) -> str:
        return ROUTE

    @property
    def flags(self) -> list[str]:
        return []

    def after_rejecting(self, why: str) -> Self:
        return self._replace(rejected=[*self.rejected, why])

    def to_json(self) -> Json:
        return flat_json(self._asdict())

    @classmethod
    def from_json(cls, sent: Json) -> Self:
        return from_flat_json(cls, sent)

"""A request for the result of one call of nvcc, gcc or clang."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from cukiln_core.requests import Assembly, flat_json, from_flat_json
from cukiln_core.values import Json

ROUTE = "cc"
# The outputs of an entry, in their order. A piece has only the first, which is
# empty in an entry that has pieces.
OUTPUTS = ("output", "inputs", "dependencies", "stdout", "stderr", "pieces")


class CcRequest(NamedTuple):
    """A request that names no header.

    The entry lists those, and the client checks them.

    If they differ on its machine, it asks again with the differences as `changes`. So a hit takes
    one request unless a header has changed, and an entry never has to be replaced.
    """

    assembly: Assembly
    kernel: str  # the source file's name
    arguments: Sequence[str] = ()  # with portable paths
    source: str = ""  # the digest of its content
    facts: Mapping[str, str] = {}  # all else that decides the output, by its name in `why`
    changes: Sequence[Sequence[str]] = ()  # each has a name, what became of it, and its new state
    piece: str = ""  # if this asks for a piece of a large output, the digest of that piece

    @property
    def route(self) -> str:
        return ROUTE

    @property
    def flags(self) -> list[str]:
        return [*self.arguments]

    def for_piece(self, digest: str) -> "CcRequest":
        return CcRequest(self.assembly, self.kernel, source=self.source, piece=digest)

    def to_json(self) -> Json:
        return flat_json(self._asdict())

    @classmethod
    def from_json(cls, sent: Json) -> Self:
        return from_flat_json(cls, sent)

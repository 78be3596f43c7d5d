"""The JSON of a request for a trace, a graph or a tuning result."""

from pydantic import Field

from cukiln_compilers.inductor.request import Kind
from cukiln_compilers.schema import AssemblyBody, Items, Members, Name
from cukiln_core.requests import TARGET_PATTERN


class InductorBody(AssemblyBody):
    target: str = Field(pattern=f"{TARGET_PATTERN}|^$")
    kernel: Name = Field("", description="A label for statistics; not in the key")
    kind: Kind
    subject: Name = Field(description="The framework's own key, or a digest of what is tuned")
    facts: Members[Name, Name]
    rejected: Items[Name] = Field(description="The earlier entries that this client cannot use")

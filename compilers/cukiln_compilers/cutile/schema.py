"""The JSON of a request to compile a cuTile Python kernel."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from cukiln_compilers.cutile.tagged_values import check_value
from cukiln_compilers.schema import Items, Members, Name, Strict
from cukiln_compilers.tileiras.schema import TileAssemblyBody
from cukiln_core.limits import MAX_VALUE_DEPTH
from cukiln_core.mode import MODES, debug_info_of

_PRECONDITION_OPS = ("add", "sub", "mul", "floordiv", "mod", "lt", "le", "eq", "ne")


def _is_precondition(sent: Any, depth: int = 0) -> Any:
    match sent:
        case (
            ["constant", "i64", int()] | ["scalar", "i64", str()] | ["extent", "i64", str(), int()]
        ):
            return sent
        case [str(op), "i64" | "u1", left, right] if op in _PRECONDITION_OPS:
            if depth >= MAX_VALUE_DEPTH:
                raise ValueError(f"values may be nested at most {MAX_VALUE_DEPTH} deep")
            _is_precondition(left, depth + 1)
            _is_precondition(right, depth + 1)
            return sent
    raise ValueError("not a term of a precondition")


Value = Annotated[Any, AfterValidator(check_value), Field(description="A tagged value")]
Version = Annotated[str, Field(pattern=r"^[0-9][0-9A-Za-z.+_-]{0,63}$")]


class Parameter(Strict):
    name: Name
    kind: Literal[
        "POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD", "VAR_POSITIONAL", "KEYWORD_ONLY", "VAR_KEYWORD"
    ]
    default: Items[Value] = Field(max_length=1)


class Function(Strict):
    name: Name
    text: str
    parameters: Items[Parameter]
    bindings: Members[Name, Value]


class Enumeration(Strict):
    name: Name
    module: Name
    qualname: Name
    integers: bool
    members: Items[tuple[Name, Value]]


class Signature(Strict):
    parameters: Items[Value]
    calling_convention: Name
    symbol: str | None


class Checks(Strict):
    version: Annotated[int, Field(ge=1, le=10**6)]
    requires: Items[Annotated[Any, AfterValidator(_is_precondition)]]
    deny_in_kernel_checks: bool
    force_device_checks: bool
    disable_hoisting: bool
    verified_at_launch: bool


class SourceBody(TileAssemblyBody):
    frontend: Version
    python: Version
    bytecode_version: Version
    switches: Items[Name]
    hints: Value
    annotations: Items[tuple[Name, Value]]
    signatures: Items[Signature] = Field(min_length=1)
    functions: Items[Function] = Field(min_length=1)
    enums: Items[Enumeration]
    locations: Items[tuple[str, Annotated[int, Field(ge=1, lt=2**31)]]] | None
    checks: Checks | None

    @model_validator(mode="after")
    def _locations_follow_the_mode(self) -> Self:
        is_placeless = debug_info_of(MODES[self.mode]) == "none" and not self.checks
        wanted = None if is_placeless else len(self.functions)
        if wanted != (None if self.locations is None else len(self.locations)):
            raise ValueError(
                "locations must be null without line info or checks, else one a function"
            )
        return self

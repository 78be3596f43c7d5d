"""What Triton's hook and its compile exchange. A hook imports this whether or not it compiles."""

from contextvars import ContextVar
from typing import Any, NamedTuple

from cukiln._compile.served import Served
from cukiln._lookups import Fault
from cukiln_compilers.toolkit import Toolkit
from cukiln_core.reasons import Reason

# Set in the threads that compile the configs of a sweep before they are timed.
is_sending_ahead = ContextVar("is_sending_ahead", default=False)


class Imported(NamedTuple):
    """This process's Triton, as its files were when it was imported."""

    toolkit: Toolkit
    fingerprint: str
    is_optional: bool


class Lowered(NamedTuple):
    served: Served
    outputs: dict[str, str | bytes]  # by stage. Triton itself runs any other
    metadata: dict[str, Any]
    fault: Fault | None = None  # to report if Triton's own stages succeed

    @classmethod
    def by_triton(cls, reason: Reason, fault: Fault | None = None) -> "Lowered":
        return cls(Served.uncached(reason), {}, {}, fault)

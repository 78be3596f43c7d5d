"""What Triton's hook and its compile exchange. A hook imports this whether or not it compiles."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from cukiln._compile.served import Served
from cukiln._lookups import Fault
from cukiln_compilers.toolkit import Toolkit
from cukiln_core.reasons import Reason

if TYPE_CHECKING:
    from cukiln._compile.pipeline import Lookup
    from cukiln._tasks import TaskPool
    from cukiln_core.requests import Key


# It takes the options and the IR of a config.
Send = Callable[[Any, Any], None]


class Ahead:
    """Lets the compile of one config of a sweep begin those of the later ones."""

    def __init__(self, pool: "TaskPool", send_later_configs: Callable[[Send], None]) -> None:
        self.pool = pool
        self.send_later_configs = send_later_configs
        self.lookups: dict[Key, Callable[[], Lookup]] = {}  # those that have begun
        self.compile_seconds = 0.0


# Set while this thread times a config.
sweep_ahead: ContextVar[Ahead | None] = ContextVar("sweep_ahead", default=None)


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

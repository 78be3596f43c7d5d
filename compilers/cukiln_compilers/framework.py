"""How a framework's code in a program talks to the cache.

The framework describes each compile as a Compilation, and has `Cache.serve` answer it. The client
implements Cache, so a framework's folder imports nothing of the client.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from enum import StrEnum
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, Self, TypeVar

from cukiln_compilers.files import DeferredMemo, stamp_of
from cukiln_core.entries import CachedResult, OutputEntry
from cukiln_core.errors import Fault, Reason
from cukiln_core.mode import CodegenMode, Optimized, mode_name
from cukiln_core.replies import Outcome
from cukiln_core.requests import Assembly, FinalKey, FinalRequest, Key, Label, Request
from cukiln_core.toolchains import ANY, Toolchain
from cukiln_core.values import Json

if TYPE_CHECKING:
    from cukiln_compilers.compiler import Compiler
    from cukiln_compilers.paths import FileNames
    from cukiln_compilers.sweeps import Sweep
    from cukiln_compilers.toolkit import Toolkit

IsCancelled = Callable[[], bool]
# A run's summary names these causes of time that was not saved: what `--share-graphs` would save,
# Dynamo's tracing, and a frontend whose result may not be uploaded.
Unsaved = Literal["graphs", "tracing", "frontend"]

_Made = TypeVar("_Made")


class Selector(NamedTuple):
    """Says which compiler a compile wants."""

    compiler: "Compiler[Any]"  # the one that makes the outputs
    frontend: str | None = None  # the version of a frontend that a worker could run before it
    toolkit: "Toolkit | None" = None  # where the caller knows better than the compiler's own search
    mode_variables: Sequence[str] = ()  # those that can set the mode, for a miss's reason
    # If the program has loaded the rest of the compiler, only these can still change its outputs.
    unloaded_files: Sequence[str] = ()

    def required(self, own: "OwnCompiler | None") -> dict[str, str]:
        """Gives the identity that a toolchain must have, by stage."""
        return {self.compiler.stage: own.identity if own else ANY}


class OwnCompiler(NamedTuple):
    """A compiler on the program's machine."""

    toolkit: "Toolkit"
    fingerprint: str
    identity: str
    variables: Sequence[str] = ()  # those that are set, and that only this release may read
    stamps: Mapping[str, tuple[int, ...]] = {}  # of its selector's unloaded files

    def is_unchanged(self) -> bool:
        if self.stamps:
            return all(stamp_of(path) == stamp for path, stamp in self.stamps.items())
        return self.toolkit.fingerprint() == self.fingerprint


class Selection(NamedTuple):
    """The compilers that a compile has got: this machine's, the server's, or both."""

    selector: Selector
    own: OwnCompiler | None
    server: Toolchain | Fault
    is_bundled: bool = False  # the toolchain is a bundle's, so nothing may wait for a server
    can_retry_with_own: bool = False  # this machine's compiler was passed over for the server's

    @property
    def identity(self) -> str:
        if self.own:
            return self.own.identity
        assert isinstance(self.server, Toolchain)
        return self.server.compilers[self.selector.compiler.stage]

    @property
    def has_server(self) -> bool:
        """Says whether one can be asked.

        Without a worker it still has what clients have uploaded.
        """
        return not isinstance(self.server, Fault) or self.server.reason is Reason.NO_WORKER

    def require_own(self, fault: Fault) -> OwnCompiler:
        """Raises the fault if this machine has no compiler to make up for it."""
        if not self.own:
            detail = f"{fault.detail}; and this machine has no {self.selector.compiler.program}"
            raise fault._replace(detail=detail).as_error()
        return self.own

    def assembly(self, target: str, mode: CodegenMode, memcheck: bool = False) -> Assembly:
        """Gives the first field of a request, for the compiler that was selected."""
        return Assembly(self.identity, target, mode, memcheck, self._host())

    def _host(self) -> str:
        """Gives the CPU that the server's compiler must be told of, or nothing.

        A compiler that puts code for a CPU in its output takes its own, unless it is told.
        """
        if self.own or isinstance(self.server, Fault) or not self.selector.compiler.targets_a_cpu:
            return ""
        import platform

        return "" if platform.machine() == (self.server.host or "x86_64") else platform.machine()


class Made(NamedTuple):
    """What a compiler made on this machine."""

    outputs: Mapping[str, bytes]
    log: str = ""
    seconds: float | None = None  # if the work was done before `run` was called


class Served(NamedTuple):
    """A compile's result, and how it came about."""

    cached: CachedResult
    outcome: Outcome
    reason: StrEnum | None = None  # why it left the fast path
    # The last stage's key, if a program ran the first. The server may know only this one.
    second_key: Key | None = None
    is_uncounted: bool = False  # a hit that the server has left for the client to count

    @classmethod
    def by_stock(
        cls, reason: StrEnum, assembly: Assembly | None = None, made: Made | None = None
    ) -> Self:
        """Stands for a compile outside the cache. It has no key, since its inputs are unknown."""
        assembly = assembly or Assembly("", "", Optimized(3, False), False)
        outputs, log, _ = made or Made({})
        entry = OutputEntry(FinalKey(Key("")), assembly, [], log, 0, outputs)
        return cls(CachedResult(None, entry, {}), "fallback", reason)

    @property
    def outputs(self) -> Mapping[str, bytes]:
        return self.cached.final.outputs

    @property
    def log(self) -> str:
        return self.cached.final.log

    def because(self, reason: StrEnum | None) -> Self:
        """Gives it this reason, unless a later stage has given it one."""
        return self._replace(reason=self.reason or reason)


class Work(NamedTuple):
    """A compile that the program is waiting for."""

    kernel: str
    route: str
    began_at: float
    noun: str  # what a run's summary calls its result
    ended_at: float | None = None  # if the program went on before the compile was counted

    @classmethod
    def begin(cls, kernel: str, route: str, noun: str = "kernel") -> Self:
        return cls(kernel, route, time.time(), noun)

    @property
    def seconds(self) -> float:
        return max(0, (self.ended_at or time.time()) - self.began_at)

    def labels(self, assembly: Assembly | None) -> dict[str, str]:
        """Gives the names by which statistics know it. A compile outside the cache has no mode."""
        is_known = assembly and (assembly.target or assembly.compiler)
        target, mode = (
            (assembly.target, mode_name(assembly.mode)) if assembly and is_known else ("", "")
        )
        kernel = self.kernel[:200].encode(errors="replace").decode().replace("\0", "?")
        labels = {"kernel": kernel, "route": self.route, "target": target, "mode": mode}
        return labels | {"toolchain": assembly.compiler if assembly else ""}


class Query(ABC):
    """Names an entry that a program wants. Its methods are all called on the program's thread."""

    selector: Selector
    label: Label
    timeout: float | None = None  # the program's limit on the compiler's time
    while_waiting: Callable[[], None] | None = None  # called if the server does not answer at once
    # It waits this many seconds, outside the wait budget, for another client that is compiling it.
    patience: float = 0
    # Keys share this machine's locks, so a patient compile inside another needs a group of its own.
    lock_group = ""

    @abstractmethod
    def request(self, selection: Selection) -> Request:
        """Makes a request of all that decides the entry. Raises CannotCache if none could."""

    def project_request(self, request: Request) -> Request | None:
        """Gives the request with file names relative to the project's root, if that is another.

        Stored entries may be under its key, so it is looked up after a miss.
        """
        return None

    def own_toolchain(self, own: OwnCompiler) -> Toolchain:
        """Describes this machine's compiler as a worker would offer it. May be slow."""
        compiler = self.selector.compiler
        details = compiler.inspect(own.toolkit).details if compiler.has_workers else {}
        return Toolchain(self.selector.required(own), **details)


class Compilation(Query):
    """One compile that a program asks for.

    A framework must write `request` and `run`. The other methods are for special cases.
    """

    # If so, the trip to a worker would be much of its time, so a client that may upload runs it.
    is_quick = False

    @abstractmethod
    def request(self, selection: Selection) -> FinalRequest:
        """Makes the request whose entry holds the outputs.

        Raises CannotCache if no key could be whole.
        """

    @abstractmethod
    def run(self, toolkit: "Toolkit", request: Any, is_cancelled: IsCancelled | None) -> Made:
        """Compiles on this machine. Raises Failure, with what the compiler said, or Cancelled."""

    def start_early(self, is_cancelled: IsCancelled) -> None:
        """May take the first steps of a quick `run`, while a lease for it is on its way."""

    def source_request(self, selection: Selection) -> Request | None:
        """Gives a request that is tried first, and lets a worker run the frontend too.

        May raise CannotCache.
        """
        return None

    def uncached_request(self, selection: Selection) -> FinalRequest:
        """Gives the request to run here, and not to store, once `request` has refused.

        If this raises CannotCache too, the framework gets that error.
        """
        return self.request(selection)

    def objection_to(self, cached: CachedResult) -> StrEnum | None:
        """Gives a reason why this machine cannot use the answer to a source request."""
        return None

    def before_fallback(self, selection: Selection, fault: Fault) -> StrEnum | None:
        """Gives a reason to count in the fault's place, if it is no fault for this compile.

        Raises CannotCache if the framework would rather compile by itself than `run`.
        """
        return None


class FrontendEntry(Protocol):
    """The entry of a first stage that only a program can run. It leads to the outputs."""

    def find(self) -> Served | None:
        """Gives the stored result, if any. May raise CannotCache, or CacheError if strict."""

    def add(self, content: bytes, details: Json, seconds: float, served: Served) -> Served:
        """Keeps and shares what the first stage made. `served` is the result of the next."""


class Pieces(Protocol):
    """An output that is too large for one entry has the rest in entries of their own."""

    def find(self, query: Query) -> bytes | None:
        """Gives a stored piece, or None."""

    def add(self, query: Query, content: bytes, seconds: float) -> None:
        """Returns once it has been stored and shared. `seconds` is its share of the compile."""


class Batch(Protocol):
    """Has the server work on many compiles at once. Each is still served in its turn."""

    def add(self, compilation: Compilation) -> None:
        """Makes its request now, so the program may go on to change what the kernel reads."""

    def send(self) -> None:
        """Sends what has been added, in the background."""

    def serve(self, compilation: Compilation) -> Served:
        """Serves as `Cache.serve` does, but waits for the same request if that has been added."""

    def close(self) -> None:
        """Drops what has not been served."""


class Cache(Protocol):
    """The cache, as a framework sees it. Most need only `guard`, `serve` and the two counts.

    A method that may use the disk or the server must be called inside `guard`.
    """

    @property
    def is_strict(self) -> bool:
        """Says whether a fault of the cache is an error."""

    @property
    def is_exporting(self) -> bool:
        """Says whether `cukiln run --export` is making a bundle of what is served."""

    @property
    def is_offline(self) -> bool:
        """Says whether there is no server, or bundles are meant to take its place."""

    @property
    def tuning(self) -> str:
        """Gives the value of CUKILN_TUNING."""

    @property
    def shares_graphs(self) -> bool:
        """Says whether CUKILN_GRAPHS asks to share torch.compile's graphs."""

    @property
    def has_summary(self) -> bool:
        """Says whether `cukiln run` will show what is counted."""

    @property
    def wait_seconds(self) -> float:
        """Gives the whole wait budget."""

    @property
    def remaps_paths(self) -> bool:
        """Says whether CUKILN_PATH_MAP lets source files get shared names."""

    @property
    def pieces(self) -> Pieces: ...

    @property
    def memo(self) -> DeferredMemo:
        """Keeps what is slow to derive in the local cache. Its faults are only misses."""

    def guard(
        self,
        ours: Callable[[], _Made],
        stock: Callable[[], _Made] | None,
        is_verdict: Callable[[Exception], bool] | None = None,
    ) -> _Made:
        """Runs `ours`. If that breaks, it runs `stock` instead, and reports the fault.

        cuKiln's own errors and a compiler's Failure are raised as they are. So is any error that
        `is_verdict` takes for the framework's refusal of a kernel.
        """

    def serve(self, compilation: Compilation) -> Served:
        """Gets the outputs from a cache, from a worker or by `compilation.run`.

        Raises CacheError, or the compiler's Failure.
        """

    def find(self, query: Query) -> Served | None:
        """Gives a stored entry, and compiles nothing. A fault is a miss. May raise CannotCache."""

    def frontend_entry(self, query: Query) -> FrontendEntry:
        """Gives access to the entry of a first stage that only a program can run."""

    def count(self, served: Served, work: Work) -> Served:
        """Counts a compile, and gives it the reason of any fault that it met along the way."""

    def count_use(self, served: Served) -> None:
        """Counts an entry that only led to another, so that prefetches and bundles have it too."""

    def count_unsaved(self, cause: Unsaved, seconds: float) -> None:
        """Tells a run's summary of time that the cache has not saved."""

    def count_failure(self, work: Work, assembly: Assembly | None, error: Exception) -> None:
        """Counts a compile that gave the program an error. It needs no guard."""

    def waiting(self, kernel: str, route: str) -> AbstractContextManager[None]:
        """Goes around a wait that no compile's count covers, for a run's summary and progress."""

    def report(self, fault: Fault) -> None:
        """Warns once that the program compiles locally. Strict mode raises the fault instead."""

    def batch(self) -> Batch:
        """Opens a batch, which the caller must close."""

    def sweep(self, selector: Selector) -> "Sweep":
        """Begins one autotuning sweep, whose result may be shared."""

    def file_names(self) -> "FileNames":
        """Gives the names for one compile's source files."""

    def hash_ahead(self, find: "Callable[[], Toolkit | None]") -> None:
        """Hashes a compiler in the background, so that a new machine has it by its first launch."""

    def expect(self, first: Label) -> None:
        """Lets a new machine start its prefetch while the framework gets ready to compile."""

    def own(self, selector: Selector) -> OwnCompiler | None:
        """Finds and identifies this machine's compiler, if it has one."""

    def select(self, selector: Selector) -> Selection:
        """Raises CacheError unless the server or this machine has a fitting compiler."""

    def offered(self, selector: Selector) -> Toolchain | Fault:
        """Gives a bundle's or the server's toolchain, for a machine that has no compiler."""

    def substitute(self, selector: Selector) -> Toolchain | None:
        """Gives the toolchain that the user has put in the place of this machine's."""

    def toolkit_includes(self, selection: Selection) -> Json:
        """Says what each of the compiler's own headers includes. None if that is unknown."""

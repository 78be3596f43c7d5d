"""What the server, the worker and the client need to know of a compiler.

All three import the subclasses, so those import their heavy parts only inside their methods.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from cukiln_compilers.toolkit import WHEEL_ROOT, Toolkit
from cukiln_core.entries import Entry, OutputEntry
from cukiln_core.errors import CacheError, ConfigurationError, Fault, Reason
from cukiln_core.mode import CodegenMode, debug_info_of
from cukiln_core.replies import Failure
from cukiln_core.requests import FinalRequest, Key, Request, final_key
from cukiln_core.toolchains import ANY, Toolchain, choose_toolchain
from cukiln_core.values import Json

if TYPE_CHECKING:
    from cukiln_compilers.diagnosis import Diagnosis, Farm
    from cukiln_compilers.differences import Difference, LongFields

_Request = TypeVar("_Request", bound=Request)


class Installation(NamedTuple):
    """What a worker has learned of a compiler on its machine."""

    identity: str  # the compiler's name in keys, which is usually `toolkit.identity()`
    details: Mapping[str, Json] = {}  # members of the worker's Toolchain
    options: Json = None  # given to each `run`
    published: Mapping[str, bytes] = {}  # kept in the queue's Redis, for servers to give out


class Allowance(NamedTuple):
    """What a confined child needs beyond Python itself and its own folder."""

    readable: list[str]  # files and folders, which it may also run
    starts_programs: bool  # or threads
    reads_system: bool = True  # /usr, /lib, /bin and Python's own libraries


class Output(NamedTuple):
    """What `Compiler.run` gave. It comes out of the sandbox, so none of it is trusted."""

    details: Json  # an object with the log, and with any outputs but the main one
    content: bytes  # the main output


class Change(NamedTuple):
    """A request of a program's earlier run, and the one that a later run made instead."""

    old: Request
    new: Request
    is_in_place: bool  # False if the new one may be an addition, such as another specialization


class Compiler(ABC, Generic[_Request]):
    """One stage of a compile. docs/architecture.md shows how to add one.

    A subclass must set the first five attributes, and write `find`, `prepare`, `run` and `entry`.
    Every other member has a default.
    """

    stage: str  # its name in toolchains, jobs and statistics
    route: str  # its requests' name in keys and in the API
    program: str  # its name in messages
    request_type: type[_Request]
    schema: str  # "module:name" of the pydantic model that validates a request; servers only

    # What people are told.
    own_title = ""  # its name in a run's summary, if that is not `program`
    name_in_misses = "assembler"  # as in "assembler 13.2 → 13.3"
    # A miss's reason says only that such a field has changed, and does not show its values.
    long_fields: "LongFields" = ()
    reasons: Iterable[StrEnum] = ()  # its folder's own, beside the core's
    # A program that happens to use the framework too must not fail `--min-hit-rate` for these.
    reasons_outside_hit_rate: Collection[StrEnum] = ()
    reasons_without_upload: Collection[StrEnum] = ()  # a token that may upload would end these

    # Its place among the stages.
    next_stage: "Compiler[Any] | None" = None  # the stage that takes its output
    client_frontend: "Compiler[Any] | None" = None  # a stage before it, which no worker runs
    has_workers = True  # if not, only clients run it

    # How a client treats it.
    search_variables: Sequence[str] = ()  # the environment variables that `find` obeys
    unkeyed_variables: Sequence[str] = ()  # each makes a client compile locally, and store nothing
    # So does a preloaded library that defines a symbol which matches this pattern.
    library_symbols: bytes = b""
    # If so, a stored entry is a hit only once the client has checked it, so the client counts it.
    is_checked_by_client = False
    takes_timeout = True  # whether its endpoint accepts a limit on the compiler's time
    targets_a_cpu = False  # whether its output holds code for the CPU that launches it

    # How a worker treats it.
    packages: Sequence[str] = ()  # all that a worker may install to get it; its own comes first
    wheel_root = WHEEL_ROOT  # where those put it, below site-packages
    is_optional = False  # if so, a worker that lacks it or has a broken one carries on quietly
    runs_source = True  # if so, only a worker that passes the sandbox probe offers it
    needs_landlock = False  # if so, only a worker that has Landlock offers it
    is_quick_to_fingerprint = True  # if not, its files are looked at only around its jobs
    is_slow_to_prepare = False  # if so, each installation's jobs fork from a prepared process
    is_inspected_by_reading = False  # if so, `inspect` depends on its files alone, and is kept

    @property
    def title(self) -> str:
        return self.own_title or self.program

    # Finding it on this machine.

    @abstractmethod
    def find(self) -> Toolkit | None:
        """Gives the installation that a program on this machine would use, if there is one."""

    def find_in(self, root: str) -> Toolkit | None:
        """Gives the installation in a folder that was added to a worker, if there is one.

        The folder is laid out as `wheel_root` is. Only a compiler that has `packages` needs this.
        """
        return None

    def inspect(self, toolkit: Toolkit) -> Installation:
        """Identifies and tries an installation before a worker offers it, which may be slow.

        Raises ConfigurationError, Failure or OSError if it does not work.
        """
        return Installation(toolkit.identity())

    def describe(self, toolchain: Toolchain) -> str:
        """Names it for people, with its version if the toolchain has that."""
        return self.program

    def obstacle_to_sharing(self, toolkit: Toolkit) -> Fault | None:
        """Says why no key can name this installation, if that is so."""
        return None

    def toolkit_includes(self, toolkit: Toolkit) -> Json:
        """Says what each of its own headers includes. May be slow."""
        return None

    def needs_toolkit_includes(self, request: _Request) -> bool:
        """Says whether a client needs those to make this request, so a bundle must hold them."""
        return False

    def packages_of_version(self, version: str) -> list[str]:
        """Gives pip's requirements if a bare version means this compiler in `toolchain add`."""
        return []

    def export_variables(self, scratch: str, shares_graphs: bool) -> Mapping[str, str]:
        """Gives the variables that `cukiln run --export` sets. `scratch` is a new, empty folder."""
        return {}

    def objection_to_bundle(self, toolchains: Sequence[Toolchain]) -> str | None:
        """Says why this machine could hit none of the entries that a bundle has of this stage."""
        theirs = {each.compilers.get(self.stage) for each in toolchains}
        is_another = (toolkit := self.find()) and toolkit.identity() not in theirs
        return f"another {self.program} than this machine's" if is_another else None

    def diagnose_machine(self) -> "Iterator[Diagnosis]":
        """Yields what `cukiln doctor` says of this machine's installation."""
        yield from ()

    def diagnose_workers(self, farm: "Farm") -> "Iterator[Diagnosis]":
        """Yields what `cukiln doctor` says of the workers that would serve this machine."""
        yield from ()

    # Routing a request to a worker.

    def request_model(self) -> Any:
        """Imports the pydantic model that `schema` names."""
        import pkgutil

        return pkgutil.resolve_name(self.schema)

    def queue(self, request: _Request) -> str:
        """Names the queue that takes this request's job."""
        return f"cukiln-{self.stage}-{request.assembly.compiler}"

    def queues(self, toolchain: Toolchain) -> list[str]:
        """Names the queues that a worker with this toolchain consumes."""
        identity = toolchain.compilers.get(self.stage)
        return [f"cukiln-{self.stage}-{identity}"] if identity else []

    def fits(self, toolchain: Toolchain, request: _Request) -> bool:
        """Says whether a client that was given this toolchain could make this request."""
        return toolchain.compilers.get(self.stage) == request.assembly.compiler

    def require_workers(self, request: _Request, offered: Sequence[Toolchain]) -> None:
        """Raises CacheError if none can serve it, or ConfigurationError if none ever could."""
        if not any(self.fits(toolchain, request) for toolchain in offered):
            identity = request.assembly.compiler[:12]
            raise CacheError(Reason.NO_WORKER, f"no worker has the {self.program} {identity}")

    def client_only_error(self) -> CacheError:
        """Gives the error for a request that needs a worker, if this stage has none."""
        return CacheError(Reason.NO_WORKER, f"only a program can run {self.program}")

    def next_request(self, request: _Request, entry: Entry) -> Request | None:
        """Gives the request for the next stage, from this stage's entry."""
        return None

    # Running it in the sandbox.

    def preload(self) -> None:
        """Runs once in the fork server, whether or not the compiler is installed."""

    @abstractmethod
    def prepare(self, toolkit: Toolkit) -> Allowance:
        """Loads what a job needs, in each child just before it is confined.

        It gives what the child must still be able to reach.
        If it `is_slow_to_prepare`, this runs in its fork server first, and must start no thread.
        """

    def warm_up(self) -> None:
        """Runs in a confined child that has no job yet."""

    @abstractmethod
    def run(self, toolkit: Toolkit, request: _Request, options: Json) -> Output:
        """Compiles in a confined child.

        Raises Failure, with what the compiler said. `options` are those of its Installation.
        """

    @abstractmethod
    def entry(self, request: _Request, output: Output, seconds: float) -> Entry:
        """Makes the entry, outside the sandbox. Raises Failure if the output is malformed.

        A last stage gives an OutputEntry, with `final_key(request)` and the request's flags.
        """

    def control_request(self, request: _Request) -> _Request | None:
        """Gives a request too plain to go wrong, with the same assembly.

        If the driver loads its cubin and refuses the request's own, the load check blames that
        cubin.
        """
        return None

    # Taking what a client has built.

    def check_upload(self, request: _Request, entry: Entry) -> None:
        """Raises ConfigurationError unless its outputs or details have the form that `entry` gives.

        The server has checked the rest of the header. This must not run or load anything.
        """

    @property
    def can_be_verified(self) -> bool:
        """Says whether a worker could build its output again."""
        return self.has_workers or bool(self.next_stage)

    def is_piece(self, request: _Request) -> bool:
        """Says whether it stands for a piece of another entry's output, and so for no compile."""
        return False

    def keys_of_pieces(self, request: _Request, entry: OutputEntry) -> list[Key]:
        """Gives the keys of the entries that hold the rest of a large output."""
        return []

    def toolchain_of(self, request: _Request) -> Toolchain:
        """Describes an upload's compiler as far as its request tells, for a bundle to name."""
        return Toolchain({(self.next_stage or self).stage: request.assembly.compiler})

    # Changing and comparing recorded requests. A change may raise ConfigurationError.

    def unrepeatable_parts(self, request: _Request) -> Sequence[str]:
        """Names the outputs or details of its entry in which two sound builds may differ."""
        return ()

    def with_target(self, request: _Request, target: str) -> _Request:
        """Gives the same request for another GPU."""
        raise ConfigurationError("only a request by the source route can change its target")

    def with_mode(self, request: _Request, mode: CodegenMode) -> _Request:
        """Gives the same request in another mode."""
        had_lines, wants_lines = (debug_info_of(m) != "none" for m in (request.assembly.mode, mode))
        if had_lines != wants_lines:
            recorded = "with" if had_lines else "without"
            raise ConfigurationError(f"it was recorded {recorded} line info")
        return with_assembly(request, mode=mode)

    def with_newest(self, request: _Request, offered: Sequence[Toolchain]) -> _Request:
        """Gives the same request for the newest of these toolchains."""
        newest = newest_with(self.stage, offered)
        return with_assembly(request, compiler=newest.compilers[self.stage])

    def with_change(self, request: _Request, change: Change) -> _Request:
        """Gives a guess at what the later run will ask for in place of this request."""
        from cukiln_compilers.merging import merge

        old, new, own = change.old.assembly, change.new.assembly, request.assembly
        if own.target == old.target != new.target:
            request = self.with_target(request, new.target)
        if own.mode == old.mode != new.mode:
            request = self.with_mode(request, new.mode)
        others = ("compiler", "host", "memcheck")
        merged = {name: merge(*(getattr(a, name) for a in (old, new, own))) for name in others}
        return with_assembly(request, **merged)

    def kernel_names(self, request: _Request) -> list[str]:
        """Gives the names by which the dashboard's search finds a request."""
        return [request.kernel]

    def facts(self, request: _Request) -> dict[str, str]:
        """Says in words, by heading, what sets a request apart from others of its name."""
        return {}

    def sources(self, request: _Request) -> dict[str, str]:
        """Gives the texts that a person could read, by name."""
        return {}

    def are_comparable(self, old: _Request, new: _Request) -> bool:
        """Says whether the new one could have taken the old one's place in a program."""
        return not self.is_piece(old)

    def differences(self, old: _Request, new: _Request) -> "list[Difference]":
        """Lists how two requests differ, apart from their assemblies."""
        from cukiln_compilers.differences import of_fields

        return [*of_fields(old, new, self.long_fields)]


class ClientCompiler(Compiler[_Request]):
    """A stage that no worker runs, so its entries in the shared cache are all uploads."""

    has_workers = False

    def find(self) -> Toolkit | None:
        return None

    def queues(self, toolchain: Toolchain) -> list[str]:
        return []

    def require_workers(self, request: _Request, offered: Sequence[Toolchain]) -> None:
        raise self.client_only_error()

    def inspect(self, toolkit: Toolkit) -> Installation:
        raise self.client_only_error()

    def prepare(self, toolkit: Toolkit) -> Allowance:
        raise self.client_only_error()

    def run(self, toolkit: Toolkit, request: _Request, options: Json) -> Output:
        raise self.client_only_error()

    def entry(self, request: _Request, output: Output, seconds: float) -> Entry:
        raise self.client_only_error()


class UnchangeableCompiler(ClientCompiler[_Request]):
    """A client's stage whose recorded requests can take no other target, mode or toolchain."""

    why_unchangeable: str

    def with_target(self, request: _Request, target: str) -> _Request:
        raise ConfigurationError(self.why_unchangeable)

    def with_mode(self, request: _Request, mode: CodegenMode) -> _Request:
        raise ConfigurationError(self.why_unchangeable)

    def with_newest(self, request: _Request, offered: Sequence[Toolchain]) -> _Request:
        raise ConfigurationError(self.why_unchangeable)


def with_assembly(request: _Request, **changes: Any) -> _Request:
    """Gives a request with these fields of its assembly changed."""
    fields: Any = request
    return type(request)(*fields._replace(assembly=request.assembly._replace(**changes)))


def newest_with(stage: str, offered: Sequence[Toolchain], frontend: str | None = None) -> Toolchain:
    if not (newest := choose_toolchain(offered, frontend, {stage: ANY})):
        raise CacheError(Reason.NO_WORKER, "no worker that fits has joined")
    return newest


def check_outputs(entry: OutputEntry, wanted: tuple[str, ...]) -> None:
    """Raises ConfigurationError unless an entry has just these outputs, in this order."""
    if tuple(entry.outputs) != wanted:
        raise ConfigurationError(f"the outputs must be {', '.join(wanted)}")


def check_cubin_entry(entry: Entry, may_be_empty: bool = False) -> None:
    """Raises ConfigurationError unless `cubin_entry` could have made it."""
    from cukiln_compilers.cubin import is_whole_cubin

    if not isinstance(entry, OutputEntry) or [*entry.outputs] != ["cubin", "extras"]:
        raise ConfigurationError("the outputs must be cubin and extras")
    cubin, extras = entry.outputs.values()
    if not (is_whole_cubin(cubin) or (may_be_empty and not cubin)):
        raise ConfigurationError("the output is not a whole cubin")
    # To parse megabytes of it would hold up the server's hits.
    if extras and not (extras.startswith(b"{") and extras.endswith(b"}")):
        raise ConfigurationError("the extras are not a JSON object")


def cubin_entry(
    stage: str, request: FinalRequest, output: Output, seconds: float, may_be_empty: bool = False
) -> OutputEntry:
    """Makes an entry of two outputs: "cubin", and "extras", which is JSON or empty."""
    from cukiln_compilers.cubin import is_whole_cubin

    details, cubin = output
    extras = str(details.get("extras", "")).encode(errors="replace")
    if not (is_whole_cubin(cubin) or (may_be_empty and not cubin)):
        raise Failure(stage, "the result is not a whole cubin")
    log, cpu_seconds = str(details.get("log", "")), details.get("cpu_seconds")
    key, assembly = final_key(request), request.assembly
    entry = OutputEntry(
        key, assembly, request.flags, log, seconds, {"cubin": cubin, "extras": extras}
    )
    return entry._replace(cpu_seconds=cpu_seconds) if isinstance(cpu_seconds, float) else entry

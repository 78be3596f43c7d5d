"""The server's endpoints as functions. What they return is verified, and faults are CacheErrors."""

import contextlib
import json
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeVar
from urllib.parse import urlencode

from cukiln._transport.connection import CutShort, Reply
from cukiln._transport.http import BINARY, JSON, Http
from cukiln_core import limits
from cukiln_core.entries import CachedResult
from cukiln_core.errors import CacheError, DamagedEntry, Fault, Reason
from cukiln_core.protocol import PROTOCOL, PROTOCOL_HEADER, mismatch
from cukiln_core.replies import OUTCOMES, Failure, Outcome, State, frame
from cukiln_core.requests import Key, Request, digest_of_key
from cukiln_core.retries import retry
from cukiln_core.toolchains import Toolchain
from cukiln_core.values import Json, canonical_json

if TYPE_CHECKING:
    from cukiln_core.jobs import Install

_MAX_JSON_BYTES = 8 * limits.MIB
_MAX_QUICK_CUTS = 3
_TOO_LARGE = (413, 414, 431)

# What the server last said of a request. It is "accepted" until its first state arrives, and
# "refused" if the server had no room for it.
Progress = State | Literal["accepted", "refused"]
OnProgress = Callable[[Progress], object]

_Said = TypeVar("_Said")


class Hit(NamedTuple):
    cached: CachedResult
    outcome: Outcome
    warning: Fault | None = None  # what the server had to work around


class Grant(NamedTuple):
    """The server's answer that this client is to compile the request, and upload the entry."""

    lease: str


class Offer(NamedTuple):
    """The toolchains that the workers have, and the one that suits the client."""

    chosen: Toolchain | None
    live: list[Toolchain]
    purge_epoch: str
    installs: bool
    identity: str | None  # of the compiler asked about, if a worker has hashed the very same files


class Prefetched(NamedTuple):
    """A part of the reply to a prefetch. Nothing in it has been verified."""

    tuning: dict[Key, Json]
    results: dict[Key, bytes]
    has_more: bool


class _NoRoom(CacheError):
    def __init__(self, retry_after: int) -> None:
        super().__init__(Reason.QUEUE_TOO_LONG, "the server has no room for the request")
        self.retry_after = retry_after


class Api:
    """The methods that wait for a job raise Failure if one of its stages fails on a worker."""

    def __init__(self, http: Http) -> None:
        self._http = http
        self.close = http.close

    def call(self, path: str, body: Json = None, silence: float = limits.SILENCE_SECONDS) -> Json:
        """Sends a GET, or a POST of `body`, and returns the JSON of the reply."""

        def ask() -> Json:
            with self._exchange(path, body and canonical_json(body), silence) as reply:
                return json.loads(_accepted(reply).read_rest(_MAX_JSON_BYTES))

        return ask() if body else _asking_again_if_cut(ask)  # Only a GET is safe to repeat.

    def toolchains(self, selector: dict[str, str | None]) -> Offer:
        query = urlencode({name: wanted for name, wanted in selector.items() if wanted})
        with _reading_a_reply():
            said = self.call(f"/v1/toolchains?{query}")
            chosen = said["chosen"] and Toolchain.from_json(said["chosen"])
            identity = said["identity"] or ""
            return Offer(
                chosen,
                [*map(Toolchain.from_json, said["offered"])],
                str(said["purge_epoch"]),
                bool(said["installs"]),
                bytes.fromhex(identity).hex() if len(identity) == 64 else None,
            )

    def install(self, wanted: "Install", dry_run: bool = False) -> tuple[str, str]:
        """Asks the workers for a compiler. Gives the install's state, and any cause."""
        try:
            with _reading_a_reply():
                said = self.call("/v1/installs" + "?dry_run=true" * dry_run, wanted._asdict())
                return str(said["state"]), str(said["detail"])
        except CacheError as error:
            if error.reason is not Reason.REFUSED:  # A token that only reads is refused.
                raise
        return "off", ""

    def purged_since(
        self, epoch: str, held: Callable[[], Iterable[str]]
    ) -> tuple[list[str] | None, str]:
        """Returns the keys purged since `epoch`, or None for all of them, and the new epoch."""
        with _reading_a_reply():
            said = self.call(f"/v1/purges?{urlencode({'since': epoch})}")
            if said["digests"] is None:
                return None, str(said["epoch"])
            digests = set(said["digests"])
            return [key for key in held() if digest_of_key(key) in digests], str(said["epoch"])

    def look_up(self, key: Key) -> CachedResult | None:
        """Returns what is stored under `key`, and never starts a compile."""

        def ask() -> CachedResult | None:
            with self._exchange(f"/v1/entries/{key}") as reply:
                if reply.status == 404:
                    reply.read_rest(_MAX_JSON_BYTES)
                    return None
                return CachedResult.from_bytes(
                    _accepted(reply).read_rest(limits.MAX_RESULT_BYTES), key
                )

        return _asking_again_if_cut(ask)

    def prefetch(self, wanted: Json) -> Iterator[Prefetched]:
        """Yields the tuning records, then each result as it arrives, then whether more remain."""
        room = limits.MAX_PREFETCH_BYTES
        with self._exchange("/v1/prefetch", canonical_json(wanted)) as reply:
            line = _accepted(reply).read_line(_MAX_JSON_BYTES)
            room -= len(line)
            yield Prefetched(dict(json.loads(line)["tuning"]), {}, False)
            while "results" in (said := json.loads(reply.read_line(_MAX_JSON_BYTES))):
                for key, size in said["results"]:
                    if not 0 < size <= room:
                        raise ValueError("the prefetch is over its limit")
                    room -= size
                    yield Prefetched({}, {key: reply.read(size)}, False)
            reply.read_rest(0)
            yield Prefetched({}, {}, bool(said["has_more"]))

    def tuning_record(self, key: Key, offered: Json = None) -> Json:
        """Offers a record, if given one, and returns the server's, unvalidated, or None."""
        with _reading_a_reply():
            return self.call(f"/v1/tuning/{key}", offered)["record"]

    def compile(
        self, request: Request, key: Key, query: Json, on_progress: OnProgress
    ) -> Hit | Grant:
        """Returns the result, stored or newly compiled. `on_progress` may raise to stop waiting."""
        body = canonical_json(request.to_json())
        if len(body) > limits.MAX_REQUEST_BYTES:
            most = limits.MAX_REQUEST_BYTES // limits.MIB
            raise CacheError(Reason.REFUSED, f"the request is over the limit of {most} MiB")
        path = f"/v1/compile/{request.route}" + (f"?{urlencode(query)}" if query else "")
        last_line, rest = self._await(path, body, on_progress)
        if "lease" in query and "lease" in last_line:
            return Grant(str(last_line["lease"]))
        return _hit_of(last_line, rest, key)

    def renew(self, key: Key, lease: str) -> None:
        self.call(f"/v1/leases/{key}", {"lease": lease, "release": False})

    def release(self, key: Key, lease: str) -> None:
        self.call(f"/v1/leases/{key}", {"lease": lease, "release": True})

    def upload(self, request: Request, entry: bytes, query: Json) -> bool:
        """Returns False if this client may not upload."""
        if len(body := frame(request.to_json(), entry)) > limits.MAX_UPLOAD_BYTES:
            most = limits.MAX_UPLOAD_BYTES // limits.MIB
            raise CacheError(Reason.REFUSED, f"the upload is over the limit of {most} MiB")
        path = f"/v1/uploads/{request.route}?{urlencode(query)}"
        with self._exchange(path, body, content_type=BINARY) as reply:
            (reply if reply.status == 403 else _accepted(reply)).read_rest(_MAX_JSON_BYTES)
            return reply.status == 200

    def prewarm(self, request: Request, key: Key) -> Hit:
        """Compiles at a lower priority than that of waiting programs."""
        path = f"/v1/compile/{request.route}?priority=prewarm"
        return _hit_of(*self._await(path, canonical_json(request.to_json()), None), key)

    def replay(self, key: Key, changes: Json) -> Outcome:
        """Compiles a recorded request again, with `changes` to it."""
        last_line, _ = self._await(f"/v1/requests/{key}/replay", canonical_json(changes), None)
        with _reading_a_reply():
            return _outcome_in(last_line)

    def recorded_result(self, key: Key) -> Hit:
        """Prewarms a recorded request as it is, even one that no client could send."""
        return _hit_of(*self._await(f"/v1/requests/{key}/replay", b"{}", None), key)

    def verify(self, key: Key) -> list[str]:
        """Builds a recorded request anew, and returns the parts that differ from those stored."""
        _, verdict = self._await(f"/v1/requests/{key}/verify", b"{}", None)
        with _reading_a_reply():
            return [str(part) for part in json.loads(verdict)]

    def _await(self, path: str, body: bytes, on_progress: OnProgress | None) -> tuple[Json, bytes]:
        """Waits for a job. Returns the last line of the reply, and the bytes after it."""
        deadline = time.monotonic() + limits.REQUEST_SECONDS

        def report(progress: Progress) -> None:
            if on_progress:
                on_progress(progress)
            if time.monotonic() > deadline:
                detail = f"no result in {limits.REQUEST_SECONDS:g} s"
                raise CacheError(Reason.QUEUE_TOO_LONG, detail)

        def ask() -> tuple[Json, bytes]:
            with self._exchange(path, body) as reply:
                _raise_if_no_room(reply)
                _accepted(reply)
                report("accepted")
                while "state" in (line := json.loads(reply.read_line(_MAX_JSON_BYTES))):
                    report(line["state"])
                return line, reply.read_rest(limits.MAX_RESULT_BYTES)

        def will_have_room(error: Exception) -> bool:
            if not isinstance(error, _NoRoom) or error.retry_after > limits.MAX_RETRY_AFTER_SECONDS:
                return False
            report("refused")
            return True

        last_line, rest = retry(lambda: _asking_again_if_cut(ask), will_have_room, pause=0.1)
        with _reading_a_reply():
            if "failure" not in last_line:
                return dict(last_line), rest
            failure = Failure.from_json(last_line["failure"])
        if failure.kind == "unavailable":
            raise CacheError(Reason.NO_WORKER, failure.log)
        raise failure

    @contextlib.contextmanager
    def _exchange(
        self,
        path: str,
        body: bytes | None = None,
        silence: float = limits.SILENCE_SECONDS,
        content_type: str = JSON,
    ) -> Iterator[Reply]:
        with _reading_a_reply(), self._http.request(path, body, silence, content_type) as reply:
            if (theirs := reply.headers.get(PROTOCOL_HEADER.lower(), PROTOCOL)) != PROTOCOL:
                raise CacheError(Reason.OTHER_PROTOCOL, mismatch(PROTOCOL, theirs))
            yield reply


@contextlib.contextmanager
def _reading_a_reply() -> Iterator[None]:
    try:
        yield
    except (DamagedEntry, LookupError, RecursionError, TypeError, ValueError) as error:
        raise CacheError(Reason.BAD_REPLY, repr(error)) from error


def _hit_of(last_line: Json, entries: bytes, key: Key) -> Hit:
    with _reading_a_reply():
        cached = CachedResult.from_bytes(entries, key)
        return Hit(cached, _outcome_in(last_line), _warning_in(last_line))


def _outcome_in(last_line: Json) -> Outcome:
    return OUTCOMES[OUTCOMES.index(last_line["outcome"])]


def _warning_in(last_line: Json) -> Fault | None:
    reason, detail = last_line.get("warning", (None, None))
    return Fault(Reason(reason), str(detail)) if reason in set(Reason) else None


def _accepted(reply: Reply) -> Reply:
    """Returns the reply if its status is 200, and otherwise raises the fault that it reports."""
    if reply.status == 200:
        return reply
    text = reply.read_rest(_MAX_JSON_BYTES).decode(errors="replace")
    try:
        detail = json.loads(text)["detail"]
    except (LookupError, TypeError, ValueError):
        detail = f"HTTP {reply.status} {reply.reason}"
        if reply.status in _TOO_LARGE:  # This is no outage, since the next request may fit.
            raise CacheError(Reason.REFUSED, f"a proxy refuses its size ({detail})") from None
        raise CacheError(Reason.SERVER_AWAY, detail) from None
    if reply.status == 503:
        raise CacheError(Reason.NO_WORKER, detail)
    reason = Reason.REFUSED if 400 <= reply.status < 500 else Reason.SERVER_AWAY
    raise CacheError(reason, f"{detail} (HTTP {reply.status})")


def _raise_if_no_room(reply: Reply) -> None:
    seconds = reply.headers.get("retry-after", "")
    if reply.status in (429, 503) and seconds.isdecimal():
        reply.read_rest(_MAX_JSON_BYTES)
        raise _NoRoom(int(seconds))


def _asking_again_if_cut(ask: Callable[[], _Said]) -> _Said:
    """Asks again when a proxy cuts a long reply. The job goes on, and the next request joins it."""
    quick_cuts, last_cut = 0, time.monotonic()

    def is_transient(error: Exception) -> bool:
        nonlocal quick_cuts, last_cut
        quick_cuts += time.monotonic() - last_cut < limits.HEARTBEAT_SECONDS
        last_cut = time.monotonic()
        return isinstance(error.__cause__, CutShort) and quick_cuts < _MAX_QUICK_CUTS

    return retry(ask, is_transient, seconds=limits.REQUEST_SECONDS)

"""The server's routes as functions. What they return has been checked; faults are CacheErrors."""

import contextlib
import json
import os
import time
from collections.abc import Callable, Iterator
from urllib.parse import urlencode

from cukiln._connection import Reply
from cukiln._http import Http
from cukiln_core import limits
from cukiln_core.entries import Answer
from cukiln_core.errors import CacheError, DamagedEntry
from cukiln_core.keys import Key
from cukiln_core.protocol import PROTOCOL, PROTOCOL_HEADER, mismatch
from cukiln_core.reasons import Reason
from cukiln_core.replies import OUTCOMES, Failure, Outcome
from cukiln_core.requests import Request
from cukiln_core.toolchains import ANY, Toolchain
from cukiln_core.values import Json, canonical_json, from_members

_LONGEST_JSON = 8 * limits.MIB
_LONGEST_ANSWER = 3 * limits.MAX_CUBIN_BYTES


class Api:
    def __init__(self, url: str, token: str | None, job: str = "") -> None:
        self._http = Http(url, token, job)

    def close(self) -> None:
        self._http.close()

    def call(self, path: str, body: Json = None, silence: float = limits.SILENCE_SECONDS) -> Json:
        with self._exchange(path, body and canonical_json(body), silence) as reply:
            return json.loads(_accepted(reply).read_rest(_LONGEST_JSON))

    def toolchain(self, wish: dict[str, str | None], program: str) -> tuple[Toolchain, str]:
        """Also gives the purge epoch."""
        query = urlencode({name: wished for name, wished in wish.items() if wished})
        with _reading_a_reply():
            said = self.call(f"/v1/toolchains?{query}")
            if (chosen := said["chosen"]) is None:
                whose = "" if ANY in wish.values() else "this machine's "
                missing = f"has {whose}{program}" if said["offered"] else "has joined the server"
                raise CacheError(Reason.NO_WORKER, f"none {missing}")
            return from_members(Toolchain, chosen), str(said["purge_epoch"])

    def identity(self, stamp: str) -> str | None:
        """That of a compiler, if a worker has hashed the very same files."""
        with _reading_a_reply():
            identity = self.call(f"/v1/identities/{stamp}")["identity"]
            return bytes.fromhex(identity).hex() if len(identity or "") == 64 else None

    def purged_since(self, epoch: str) -> tuple[list[str] | None, str]:
        """The keys, or None for all of them, and the epoch that this brings the caller to."""
        with _reading_a_reply():
            said = self.call(f"/v1/purges?{urlencode({'since': epoch})}")
            if said["keys"] is None:
                return None, str(said["epoch"])
            # Through bytes, since these become the names of files to remove.
            keys = [bytes.fromhex(key).hex() for key in said["keys"] if len(key) == 64]
            return keys, str(said["epoch"])

    def look_up(self, key: Key) -> Answer | None:
        with self._exchange(f"/v1/entries/{key}") as reply:
            if reply.status == 404:
                reply.read_rest(_LONGEST_JSON)
                return None
            return Answer.from_bytes(_accepted(reply).read_rest(_LONGEST_ANSWER), key)

    def compile(
        self, request: Request, key: Key, timeout: float | None, has_waited: Callable[[float], bool]
    ) -> tuple[Answer, Outcome]:
        """Raises Failure for a stage that failed on a worker.

        `has_waited` is asked whether a wait in the queue, begun at the given time, is too long.
        """
        body = canonical_json(request.to_json())
        if len(body) > limits.MAX_REQUEST_BYTES:
            most = limits.MAX_REQUEST_BYTES // limits.MIB
            raise CacheError(Reason.REFUSED, f"the request is over the limit of {most} MiB")
        query = f"?{urlencode({'timeout': timeout})}" if timeout else ""
        return self._answer(f"/v1/compile/{request.route}{query}", body, key, has_waited)

    def prewarm(self, request: Request, key: Key) -> tuple[Answer, Outcome]:
        """Raises Failure, as `compile` does."""
        path = f"/v1/compile/{request.route}?priority=prewarm"
        return self._answer(path, canonical_json(request.to_json()), key, _never)

    def replay(self, key: Key, changes: Json) -> Outcome:
        """Raises Failure, as `compile` does."""
        return self._await(f"/v1/requests/{key}/replay", canonical_json(changes), _never)[1]

    def verify(self, key: Key) -> list[str]:
        """The parts of its entries that a new build gives otherwise. Raises Failure."""
        verdict, _ = self._await(f"/v1/requests/{key}/verify", b"{}", _never)
        with _reading_a_reply():
            return [str(part) for part in json.loads(verdict)]

    def _answer(
        self, path: str, body: bytes, key: Key, has_waited: Callable[[float], bool]
    ) -> tuple[Answer, Outcome]:
        entries, outcome = self._await(path, body, has_waited)
        with _reading_a_reply():
            return Answer.from_bytes(entries, key), outcome

    def _await(
        self, path: str, body: bytes, has_waited: Callable[[float], bool]
    ) -> tuple[bytes, Outcome]:
        started = time.monotonic()
        while True:
            with self._exchange(path, body) as reply:
                if (pause := _pause_asked(reply)) is None:
                    last_line = _await_end(_accepted(reply), started, has_waited)
                    rest = reply.read_rest(_LONGEST_ANSWER)
                    if "failure" not in last_line:
                        return rest, OUTCOMES[OUTCOMES.index(last_line["outcome"])]
                    failure = Failure.from_json(last_line["failure"])
                    break
            if pause > limits.QUEUE_SECONDS or _is_late(started, started - pause, has_waited):
                raise CacheError(Reason.QUEUE_TOO_LONG, "the server has no room for the request")
            # Clients that were refused together must not come back together.
            time.sleep(pause + os.urandom(1)[0] / 512)
        if failure.kind == "unavailable":
            raise CacheError(Reason.NO_WORKER, failure.log)
        raise failure

    @contextlib.contextmanager
    def _exchange(
        self, path: str, body: bytes | None = None, silence: float = limits.SILENCE_SECONDS
    ) -> Iterator[Reply]:
        with _reading_a_reply(), self._http.request(path, body, silence) as reply:
            if (theirs := reply.headers.get(PROTOCOL_HEADER.lower(), PROTOCOL)) != PROTOCOL:
                raise CacheError(Reason.OTHER_PROTOCOL, mismatch(PROTOCOL, theirs))
            yield reply


@contextlib.contextmanager
def _reading_a_reply() -> Iterator[None]:
    try:
        yield
    except (DamagedEntry, LookupError, RecursionError, TypeError, ValueError) as error:
        raise CacheError(Reason.BAD_REPLY, repr(error)) from error


def _accepted(reply: Reply) -> Reply:
    if reply.status == 200:
        return reply
    text = reply.read_rest(_LONGEST_JSON).decode(errors="replace")
    try:
        detail = json.loads(text)["detail"]
    except (LookupError, TypeError, ValueError):
        raise CacheError(Reason.SERVER_AWAY, f"HTTP {reply.status} {reply.reason}") from None
    if reply.status == 503:
        raise CacheError(Reason.NO_WORKER, detail)
    reason = Reason.REFUSED if 400 <= reply.status < 500 else Reason.SERVER_AWAY
    raise CacheError(reason, f"{detail} (HTTP {reply.status})")


def _pause_asked(reply: Reply) -> int | None:
    """The seconds after which a refused request may be sent again."""
    seconds = reply.headers.get("retry-after", "")
    if reply.status not in (429, 503) or not seconds.isdecimal():
        return None
    reply.read_rest(_LONGEST_JSON)
    return int(seconds)


def _await_end(reply: Reply, started: float, has_waited: Callable[[float], bool]) -> Json:
    last_running = started
    while "state" in (line := json.loads(reply.read_line(_LONGEST_JSON))):
        now = time.monotonic()
        if line["state"] != "queued":
            last_running = now
        if _is_late(started, last_running, has_waited):
            raise CacheError(Reason.QUEUE_TOO_LONG, f"no result after {now - started:.0f} s")
    return line


def _never(_: float) -> bool:
    return False


def _is_late(started: float, queued_since: float, has_waited: Callable[[float], bool]) -> bool:
    return has_waited(queued_since) or time.monotonic() - started > limits.REQUEST_SECONDS

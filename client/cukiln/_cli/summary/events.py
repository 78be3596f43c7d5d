"""Reads the log that the processes of one `cukiln run` write."""

import contextlib
import json
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from cukiln_compilers.all_compilers import BY_ROUTE
from cukiln_core.values import Json, from_members


class Compile(NamedTuple):
    outcome: str  # or "failed"
    reason: str | None
    key: str | None
    kernel: str
    route: str
    target: str
    mode: str
    toolchain: str
    noun: str
    at: float
    waited: float
    cost: float | None  # what its compilers took elsewhere or earlier. None if they ran here
    thread: int
    error: str = ""


class Sweep(NamedTuple):
    outcome: str
    reason: str | None
    seconds: float  # of timing: its own, or those that its shared result has saved
    skipped: float  # the seconds of the compiles that its shared result has saved
    at: float
    waited: float  # with its compiles
    thread: int


class Span(NamedTuple):
    """A wait that may hold compiles, such as all of one torch.compile."""

    kernel: str
    route: str
    at: float
    pid: int
    thread: int
    waited: float = 0  # once it has ended


class Events:
    def __init__(self, log: Path) -> None:
        self._log, self._bytes_read = log, 0
        self.compiles: list[Compile] = []
        self.sweeps: dict[str, Sweep] = {}  # by id, since only a sweep's latest line counts
        self._ended_spans = defaultdict[int, list[Span]](list)  # by thread
        self.open_spans: dict[str, Span] = {}
        self.unsaved: dict[str, dict[int, float]] = {}  # seconds, by cause and process
        self.faults: dict[str, str] = {}  # the first detail of each reason
        self.python_starts: dict[int, float] = {}  # by process, which is its first thread too
        self.loaded: dict[str, set[tuple[int, ...]]] = defaultdict(set)  # Pythons, by package
        self.has_had_no_reply = False

    @property
    def spans(self) -> list[Span]:
        return [span for own in self._ended_spans.values() for span in own]

    def read(self) -> bool:
        """Takes the lines that are new, and says whether there were any."""
        with contextlib.suppress(OSError), self._log.open("rb") as file:  # it may have been deleted
            file.seek(self._bytes_read)
            lines = file.read().split(b"\n")[:-1]
            self._bytes_read += sum(map(len, lines)) + len(lines)
            for line in lines:
                with contextlib.suppress(LookupError, TypeError, ValueError):  # a full disk cuts it
                    self._add(json.loads(line))
            return bool(lines)
        return False

    def _add(self, line: Json) -> None:
        match line["kind"]:
            case "compile":
                self.compiles.append(each := from_members(Compile, line))
                self._drop_spans_of(each)
            case "sweep":
                self.sweeps[line["id"]] = from_members(Sweep, line)
            case "span":
                self.open_spans[line["id"]] = from_members(Span, line)
            case "span end":
                span = self.open_spans.pop(line["id"])
                span = span._replace(waited=max(0, line["at"] - span.at))
                self._ended_spans[span.thread].append(span)
            case "unsaved":
                by_process = self.unsaved.setdefault(line["cause"], defaultdict(float))
                by_process[line["pid"]] += line["seconds"]
            case "fault":
                self.faults.setdefault(line["reason"], line["detail"])
            case "python":
                self.python_starts.setdefault(line["pid"], line["at"])
            case "import":
                self.loaded[line["package"]].add(tuple(line["python"]))
            case "no reply":
                self.has_had_no_reply = True

    def _drop_spans_of(self, finished: Compile) -> None:
        """Drops the spans that showed a compile while it ran, since its own line has the wait.

        Such a span may also cover an upload, for which the program has not waited.
        """
        spans = self._ended_spans[finished.thread]
        while spans and spans[-1].at >= finished.at and spans[-1].route == finished.route:
            spans.pop()


def compiler_title(route: str) -> str:
    return BY_ROUTE[route].title if route in BY_ROUTE else route

"""One call of `triton.compile`, which asks for its files, and then runs its frontend and stages."""

import functools
import json
import sys
import time
from collections.abc import Callable
from enum import StrEnum
from typing import Any

import triton
from triton.runtime.errors import PTXASError

from cukiln_compilers.framework import Served, Work
from cukiln_compilers.triton import TritonReason
from cukiln_compilers.triton.capture import (
    BackEnd,
    FileNamer,
    Hooked,
    current_mode,
    require_true_places,
)
from cukiln_compilers.triton.compilation import IrRequests, running_sweep
from cukiln_compilers.triton.kernel_facts import facts_of
from cukiln_compilers.triton.kernel_files import KernelFiles
from cukiln_compilers.triton.source import SourceQuery
from cukiln_core import log
from cukiln_core.errors import CannotCache, Fault, Reason
from cukiln_core.replies import Failure
from cukiln_core.requests import Assembly, Label

Stage = Callable[[Any, dict[str, Any]], Any]

_TEXTS = ("ttir", "glir", "ttgir", "llir", "ptx")  # in the order of their stages


class CompileCall:
    def __init__(
        self,
        hooked: Hooked,
        work: Work,
        source: Any,
        backend: Any,
        options: Any,
        variables: dict[str, str],
    ) -> None:
        self._hooked, self._cache = hooked, hooked.cache
        self._source, self._backend, self.options = source, backend, options
        self._variables = variables
        self._work = work
        self._query: SourceQuery | None = None
        self._reason: StrEnum | None = None  # why it gets no entry by its source
        self._found: Served | None = None  # by the query
        self._tritons_key, self._frontend_began_at = "", 0.0
        self._served: Served | None = None  # by the IR
        self._outputs: dict[str, str | bytes] = {}  # by stage. Triton itself runs any other
        self._fault: Fault | None = None  # to report if Triton's own stages succeed
        self._refusal: Exception | None = None  # of this machine's ptxas
        self._assembly = Assembly("", f"sm_{backend.target.arch}", current_mode(), False)
        self._has_failed = False
        self._cache.expect(Label(source.name, self._assembly.target, self._assembly.mode))

    def look_up(self, tritons_key: Callable[[], str]) -> str:
        """Gives Triton's own key, whose hash names the kernel.

        Triton hashes all of its files to make it. An entry holds the key, so a hit spares that.
        """
        self._found = self._counting_failure(self._cache.guard, self._find, lambda: None)
        entry = self._found and self._found.cached.intermediate
        details = entry.details if entry else {}
        is_known = details.get("source_hash") == self._source.hash()
        self._tritons_key = details["tritons_key"] if is_known else tritons_key()
        self._frontend_began_at = time.monotonic()
        return self._tritons_key

    @property
    def is_found(self) -> bool:
        return self._found is not None

    def files(self, key: str) -> KernelFiles:
        """Gives the stand-in for Triton's cache manager.

        `key` is Triton's own hash of the kernel.
        """
        return KernelFiles(key, self._find_files)

    def count_failure(self, error: Exception) -> None:
        if not self._has_failed:
            self._has_failed = True
            self._cache.count_failure(self._work, self._assembly, error)

    def answer(self, stages: dict[str, Stage], language: Any) -> None:
        """Replaces the stages. The first to run gets the outputs of all."""
        stock = dict(stages)

        def run(name: str, given: Any, metadata: dict[str, Any]) -> Any:
            if not self._served:
                later = [*stock][[*stock].index(name) :]
                self._served = Served.by_stock(TritonReason.PATCHED_TRITON, self._assembly)
                if stages == ours:
                    self._served = self._cache.guard(
                        lambda: self._lower(language, later, given, metadata), self._give_up
                    )
            if self._refusal:
                raise self._refusal
            made = self._outputs.get(name) or stock[name](given, metadata)
            if name == [*stock][-1]:
                self._count(self._served, metadata)
            return made

        ours: dict[str, Stage] = {
            name: functools.partial(self._counting_failure, run, name) for name in stages
        }
        stages.update(ours)

    def _counting_failure(self, step: Callable[..., Any], *given: Any) -> Any:
        try:
            return step(*given)
        except Exception as error:
            self.count_failure(error)
            raise

    def _find_files(self, files: KernelFiles, name: str) -> dict[str, str] | None:
        def write(served: Served) -> dict[str, str]:
            metadata = {"hash": files.key, "target": self._backend.target, **vars(self.options)}
            metadata |= {**self._variables, "triton_version": triton.__version__}
            assert served.cached.intermediate
            source = {"source": served.cached.intermediate.content}
            group = files.put_all(name, source | self._unpack(served, metadata), metadata)
            self._count(served, metadata)
            return group

        found, self._found = self._found, None  # it must never answer for a later compile
        return self._cache.guard(lambda: write(found), lambda: None) if found else None

    def _find(self) -> Served | None:
        try:
            back_end = BackEnd(self._hooked, self._backend, self.options)
            self._query = SourceQuery(self._cache, back_end, self._source)
            return None if triton.knobs.compilation.always_compile else self._query.entry.find()
        except CannotCache as obstacle:
            log.debug("running the frontend of %s: %s", self._source.name, obstacle)
            is_source = isinstance(self._source, triton.compiler.ASTSource)
            if is_source and obstacle.reason is TritonReason.UNPROVEN_SOURCE:
                self._reason = obstacle.reason
            self._query = None
            return None

    def _lower(
        self, language: Any, stages: list[str], module: Any, metadata: dict[str, Any]
    ) -> Served:
        seconds, query = round(time.monotonic() - self._frontend_began_at, 3), self._query
        context = getattr(module, "context", None)  # PTX and LLVM IR are only text
        requests = IrRequests(self._hooked, self._backend, language, stages, context)
        try:
            # A kernel with a query has run none of the program's code that could change this.
            if query:
                back_end, names = query.back_end, query.files
            else:
                back_end = BackEnd(self._hooked, self._backend, self.options)
                names = FileNamer(self._cache.file_names(), back_end.capability)
            request = back_end.request(language, stages, module, names)
            is_as_foreseen = query and query.has_foreseen(request)
            served = requests.serve(back_end, request._replace(kernel_facts=facts_of(self._source)))
            extras = json.loads(served.outputs["extras"])
            require_true_places(request, extras["stages"].get("ptx", ""))
        except CannotCache as obstacle:
            log.debug("leaving a kernel to Triton: %s", obstacle)
            self._fault = requests.workers_failure
            return Served.by_stock(obstacle.reason, self._assembly)
        except Failure as failure:  # from the text, so its message may lack the real paths
            if isinstance(failure.__cause__, PTXASError):  # which names none, and has been printed
                self._refusal = failure.__cause__
            self._fault = Fault(Reason.INTERNAL_ERROR, failure.first_line)
            return self._give_up()
        if query and is_as_foreseen:
            details = {"files": request.files, "source_hash": self._source.hash()}
            details["tritons_key"] = self._tritons_key
            served = query.entry.add(request.ir.encode(), details, seconds, served)
        elif query:
            log.debug("the frontend of %s changed a value, or read another file", self._source.name)
            self._reason = TritonReason.UNPROVEN_SOURCE
        self._outputs = self._unpack(served, metadata)
        return served.because(self._reason)

    def _give_up(self) -> Served:
        return Served.by_stock(Reason.INTERNAL_ERROR, self._assembly)

    def _unpack(self, served: Served, metadata: dict[str, Any]) -> dict[str, Any]:
        """Gives the output of each stage in their order, and does what else the stages did."""
        extras = json.loads(served.outputs["extras"])
        texts = {name: extras["stages"][name] for name in _TEXTS if name in extras["stages"]}
        metadata.update(extras["metadata"])
        if served.log:
            print(served.log, end="", file=sys.stderr)
        return texts | {"cubin": served.outputs["cubin"]}

    def _count(self, served: Served, metadata: dict[str, Any]) -> None:
        if self._fault:
            self._cache.report(self._fault)
        if sweep := running_sweep.get():
            sweep.compile_seconds += self._work.seconds
        self._cache.count(served, self._work._replace(kernel=str(metadata.get("name", ""))))

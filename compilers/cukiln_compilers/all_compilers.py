"""Loads the compiler of every framework in the registry."""

from enum import StrEnum
from typing import Any

from cukiln_compilers import FRAMEWORKS
from cukiln_compilers.compiler import ClientCompiler, Compiler
from cukiln_core.errors import Reason
from cukiln_core.protocol import PROTOCOL
from cukiln_core.requests import Request
from cukiln_core.toolchains import Toolchain

BY_FOLDER: dict[str, Compiler[Any]] = {
    framework.folder: framework.load("compiler").COMPILER for framework in FRAMEWORKS
}
COMPILERS = {compiler.stage: compiler for compiler in BY_FOLDER.values()}  # that workers may run
_ALL = [*COMPILERS.values(), *filter(None, (each.client_frontend for each in COMPILERS.values()))]

BY_ROUTE = {compiler.route: compiler for compiler in _ALL}
# Those whose entries a client may upload: every last stage, and the stages that no worker runs.
UPLOADABLE = [each for each in _ALL if not each.next_stage or isinstance(each, ClientCompiler)]
REQUEST_CLASSES: dict[str, type[Request]] = {each.route: each.request_type for each in _ALL}
REASONS: list[StrEnum] = [*Reason, *(reason for each in _ALL for reason in each.reasons)]


def compiler_of(request: Request) -> Compiler[Any]:
    return BY_ROUTE[request.route]


def queue_for(request: Request) -> str:
    return _of_this_protocol(compiler_of(request).queue(request))


def queues_of(toolchain: Toolchain) -> dict[str, str]:
    """The stage of each queue that a worker with this toolchain consumes."""
    return {
        _of_this_protocol(queue): compiler.stage
        for compiler in _ALL
        for queue in compiler.queues(toolchain)
    }


def _of_this_protocol(queue: str) -> str:
    """A worker of another protocol could misread a job, so each protocol has its own queues."""
    return f"{queue}-v{PROTOCOL}"

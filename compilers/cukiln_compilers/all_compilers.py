"""Loads the compiler of every framework in the registry."""

from enum import StrEnum
from typing import Any

from cukiln_compilers import FRAMEWORKS
from cukiln_compilers.compiler import Compiler
from cukiln_core.errors import Reason
from cukiln_core.protocol import PROTOCOL
from cukiln_core.requests import Request
from cukiln_core.toolchains import Toolchain

BY_FOLDER: dict[str, Compiler[Any]] = {
    framework.folder: framework.load("compiler").COMPILER for framework in FRAMEWORKS
}
# These are the compilers that workers may run, by stage.
COMPILERS = {each.stage: each for each in BY_FOLDER.values() if each.has_workers}
STAGES = [each.stage for each in BY_FOLDER.values()]  # statistics count the runs of each
_ALL = [*BY_FOLDER.values(), *filter(None, (each.client_frontend for each in BY_FOLDER.values()))]

BY_ROUTE = {compiler.route: compiler for compiler in _ALL}
# A client may upload the entries of every last stage, and of the stages that no worker runs.
UPLOADABLE = [each for each in _ALL if not each.next_stage or not each.has_workers]
REQUEST_CLASSES: dict[str, type[Request]] = {each.route: each.request_type for each in _ALL}
REASONS: list[StrEnum] = [*Reason, *(reason for each in _ALL for reason in each.reasons)]


def compiler_of(request: Request) -> Compiler[Any]:
    return BY_ROUTE[request.route]


def queue_for(request: Request) -> str:
    return _of_this_protocol(compiler_of(request).queue(request))


def queues_of(toolchain: Toolchain) -> dict[str, str]:
    """Gives the stage of each queue that a worker with this toolchain consumes."""
    return {
        _of_this_protocol(queue): compiler.stage
        for compiler in _ALL
        for queue in compiler.queues(toolchain)
    }


def _of_this_protocol(queue: str) -> str:
    """Adds the protocol to a queue's name, since a worker of another could misread the job."""
    return f"{queue}-v{PROTOCOL}"

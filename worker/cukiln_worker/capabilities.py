"""What this worker can do: its compilers, its GPUs, and whether it may be trusted with source."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

from cukiln_compilers.all_compilers import COMPILERS
from cukiln_compilers.compiler import Compiler, Installation
from cukiln_compilers.toolkit import Toolkit
from cukiln_core.errors import ConfigurationError, Error
from cukiln_core.replies import Failure
from cukiln_core.settings import ServiceSettings
from cukiln_core.toolchains import Toolchain
from cukiln_worker.build import Builder
from cukiln_worker.gpu.load_check import Gpus
from cukiln_worker.inspections import inspect_once
from cukiln_worker.sandbox.probe import find_escapes
from cukiln_worker.sandbox.runner import Sandbox

logger = logging.getLogger("cukiln.worker")


class Capabilities(NamedTuple):
    builders: dict[str, Builder]  # by stage
    toolchain: Toolchain
    # By fingerprint, so that a client with these files need not hash them.
    identities: dict[str, str]
    sandbox: Sandbox
    gpus: Gpus
    refused: set[str]  # the stages that cannot be confined well enough here
    absent: Sequence[Compiler[Any]] = ()  # perhaps only for the moment, while pip replaces one

    async def found_in(self, root: str) -> "Capabilities":
        """Gives the capabilities of the compilers in another toolkit. Raises ConfigurationError."""
        builders = _builders(lambda compiler: compiler.find_in(root), self.sandbox, self.gpus)
        await asyncio.to_thread(_inspect, builders)
        if not (found := _offering(builders, self.sandbox, self.gpus, self.refused)).builders:
            raise ConfigurationError(f"{root} has no compiler that this worker may run")
        return found

    def take_use(self) -> bool:
        """Says whether it has run a job since the last call."""
        used = [builder for builder in self.builders.values() if builder.was_used]
        for builder in used:
            builder.was_used = False
        return bool(used)

    def are_stale(self) -> bool:
        try:
            if any(compiler.find() for compiler in self.absent):
                return True
        except (Error, OSError):
            return True
        return any(
            builder.is_stale() if builder.compiler.is_quick_to_fingerprint else builder.was_stale
            for builder in self.builders.values()
        )


async def find_capabilities(
    sandbox: Sandbox, gpus: Gpus, settings: ServiceSettings
) -> Capabilities:
    allow_unconfined = settings.allow_unconfined
    builders = _builders(lambda compiler: compiler.find(), sandbox, gpus)
    if not builders:
        raise ConfigurationError(
            "a worker needs a compiler: install cuKiln with its `worker` extra"
        )
    absent = [each for each in COMPILERS.values() if all(b.compiler is not each for b in builders)]
    riskiest = max(builders, key=lambda builder: builder.compiler.runs_source)
    steps = (
        asyncio.to_thread(_inspect, builders, settings.data_dir.expanduser() / "inspections"),
        find_escapes(sandbox, riskiest.setup),
        gpus.find(),
    )
    # Each is left to end, so that an error in one leaves no process of another behind.
    ended = await asyncio.gather(*steps, return_exceptions=True)
    for error in (each for each in ended if isinstance(each, BaseException)):
        raise error
    escapes = cast(list[str], ended[1])
    refused = set()
    for mechanism in sandbox.missing_confinement:
        logger.warning("%s is not available here, so jobs are not fully confined", mechanism)
    if "landlock" in sandbox.missing_confinement:
        refused |= {stage for stage, compiler in COMPILERS.items() if compiler.needs_landlock}
    if escapes:
        verdict = "running source anyway" if allow_unconfined else "taking only assembler jobs"
        logger.warning("the sandbox probe failed (%s); %s", ", ".join(escapes), verdict)
    if escapes and not allow_unconfined:
        refused |= {stage for stage, compiler in COMPILERS.items() if compiler.runs_source}
    for compiler in absent:
        level = logging.INFO if compiler.is_optional else logging.WARNING
        logger.log(level, "%s is not offered, since it cannot be found here", compiler.program)
    return _offering(builders, sandbox, gpus, refused)._replace(absent=absent)


def _builders(
    find: Callable[[Compiler[Any]], Toolkit | None], sandbox: Sandbox, gpus: Gpus
) -> list[Builder]:
    found = {compiler: find(compiler) for compiler in COMPILERS.values()}
    return [Builder(each, files, sandbox, gpus) for each, files in found.items() if files]


def _offering(
    builders: list[Builder], sandbox: Sandbox, gpus: Gpus, refused: set[str]
) -> Capabilities:
    details = {k: v for each in reversed(builders) for k, v in each.installation.details.items()}
    offered = {each.compiler.stage: each for each in builders if each.compiler.stage not in refused}
    toolchain = Toolchain({k: each.installation.identity for k, each in offered.items()}, **details)
    hashed = (each for each in builders if not (each.compiler.next_stage or each.is_stale()))
    identities = {builder.fingerprint: builder.installation.identity for builder in hashed}
    return Capabilities(offered, toolchain, identities, sandbox, gpus, refused)


def _inspect(builders: list[Builder], kept_in: Path | None = None) -> None:
    """Removes an optional one that does not work, unless it is all that there is."""
    for builder in [*builders]:
        try:
            builder.installation = _installation_of(builder, kept_in)
        except ConfigurationError as error:
            if not builder.compiler.is_optional or builders == [builder]:
                raise
            logger.warning("%s is not offered: %s", builder.compiler.program, error)
            builders.remove(builder)


def _installation_of(builder: Builder, kept_in: Path | None) -> Installation:
    program = builder.toolkit.program
    try:
        if kept_in and builder.compiler.is_inspected_by_reading:
            return inspect_once(builder, kept_in)
        return builder.compiler.inspect(builder.toolkit)
    except Failure as failure:
        raise ConfigurationError(f"{program} does not work: {failure.log}") from failure
    except OSError as error:
        raise ConfigurationError(f"{program} could not be started: {error}") from error

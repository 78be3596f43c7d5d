"""What this worker can do: its compilers, its GPUs, and whether it may be trusted with source."""

import asyncio
import logging
from typing import NamedTuple

from cukiln_compilers.registry import COMPILERS
from cukiln_core.errors import ConfigurationError
from cukiln_core.replies import Failure
from cukiln_core.toolchains import Toolchain
from cukiln_worker.build import Builder
from cukiln_worker.gpu.load_check import Gpus
from cukiln_worker.sandbox.probe import find_escapes
from cukiln_worker.sandbox.runner import Sandbox

logger = logging.getLogger("cukiln.worker")


class Capabilities(NamedTuple):
    builders: dict[str, Builder]  # by stage
    toolchain: Toolchain
    gpus: list[str]

    def identities(self) -> dict[str, str]:
        """By fingerprint, so that a client with the very same files need not hash them."""
        return {
            builder.fingerprint: builder.installation.identity
            for builder in self.builders.values()
            if not (builder.compiler.next_stage or builder.is_stale())
        }

    def are_stale(self) -> bool:
        return any(
            builder.is_stale() if builder.compiler.is_quick_to_fingerprint else builder.was_stale
            for builder in self.builders.values()
        )


async def find_capabilities(sandbox: Sandbox, gpus: Gpus, allow_unconfined: bool) -> Capabilities:
    found = {compiler: compiler.find() for compiler in COMPILERS.values()}
    builders = [Builder(each, files, sandbox, gpus) for each, files in found.items() if files]
    if not builders:
        raise ConfigurationError(
            "a worker needs a compiler: install cuKiln with its `worker` extra"
        )
    riskiest = max(builders, key=lambda builder: builder.compiler.runs_source)
    _, escapes, _ = await asyncio.gather(
        asyncio.to_thread(_inspect, builders), find_escapes(sandbox, riskiest.setup), gpus.find()
    )
    details = {k: v for each in reversed(builders) for k, v in each.installation.details.items()}
    for mechanism in sandbox.missing_confinement:
        logger.warning("%s is not available here, so jobs are not fully confined", mechanism)
    if "landlock" in sandbox.missing_confinement:
        builders = [each for each in builders if not each.compiler.needs_landlock]
    if escapes:
        verdict = "running source anyway" if allow_unconfined else "taking only assembler jobs"
        logger.warning("the sandbox probe failed (%s); %s", ", ".join(escapes), verdict)
        builders = [each for each in builders if allow_unconfined or not each.compiler.runs_source]
    offered = {builder.compiler.stage: builder for builder in builders}
    identities = {stage: builder.installation.identity for stage, builder in offered.items()}
    return Capabilities(offered, Toolchain(identities, **details), gpus.targets)


def _inspect(builders: list[Builder]) -> None:
    for builder in builders:
        program = builder.toolkit.program
        try:
            builder.installation = builder.compiler.inspect(builder.toolkit)
        except Failure as failure:
            raise ConfigurationError(f"{program} does not work: {failure.log}") from failure
        except OSError as error:
            raise ConfigurationError(f"{program} could not be started: {error}") from error

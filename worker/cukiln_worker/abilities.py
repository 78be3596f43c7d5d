"""What this worker can do: its compilers, its GPUs, and whether it may be trusted with source."""

import asyncio
import logging
from typing import NamedTuple

from cukiln_core.errors import ConfigurationError
from cukiln_core.jobs import Stage
from cukiln_core.replies import Failure
from cukiln_core.toolchains import Toolchain
from cukiln_core.values import canonical_json
from cukiln_worker.build import Builder
from cukiln_worker.compilers.cutile.probing import describe_toolchain
from cukiln_worker.compilers.nvrtc.install import find_nvrtc
from cukiln_worker.compilers.nvrtc.toolkit_includes import index_toolkit
from cukiln_worker.compilers.tileiras import makes_remarks
from cukiln_worker.compilers.toolkit import find_toolkit
from cukiln_worker.gpu.load_check import Gpus
from cukiln_worker.sandbox.runner import Sandbox
from cukiln_worker.sandbox.self_test import find_breaches

logger = logging.getLogger("cukiln.worker")


class Abilities(NamedTuple):
    builders: dict[Stage, Builder]
    toolchain: Toolchain
    gpus: list[str]
    toolkit_includes: bytes  # of NVRTC's headers, as JSON; empty without NVRTC

    def identities(self) -> dict[str, str]:
        """By stamp, so that a client with the very same files need not hash them."""
        known = {"assembler": self.toolchain.assembler, "nvrtc": self.toolchain.nvrtc}
        return {
            builder.stamp: identity
            for stage, builder in self.builders.items()
            if (identity := known.get(stage)) and not builder.is_stale()
        }

    def are_stale(self) -> bool:
        # NVRTC has thousands of headers, so it is looked at only around its own jobs.
        builders = self.builders
        return builders["assembler"].is_stale() or any(b.was_stale for b in builders.values())


async def find_abilities(sandbox: Sandbox, gpus: Gpus, allow_unconfined: bool) -> Abilities:
    (builders, toolchain, includes), breaches, _ = await asyncio.gather(
        asyncio.to_thread(_inspect_compilers, sandbox, gpus), find_breaches(sandbox), gpus.find()
    )
    for mechanism in sandbox.missing_confinement:
        logger.warning("%s is not available here, so jobs are not fully confined", mechanism)
    if "landlock" in sandbox.missing_confinement:
        # Nothing else would keep an #include from reading this machine's files.
        toolchain = toolchain._replace(nvrtc=None)
    if breaches:
        verdict = "running source anyway" if allow_unconfined else "taking only assembler jobs"
        logger.warning("the confinement self-test failed (%s); %s", ", ".join(breaches), verdict)
        if not allow_unconfined:
            toolchain = toolchain._replace(frontend="", nvrtc=None)
    return Abilities(builders, toolchain, gpus.targets, includes)


def _inspect_compilers(
    sandbox: Sandbox, gpus: Gpus
) -> tuple[dict[Stage, Builder], Toolchain, bytes]:
    if not (toolkit := find_toolkit()):
        raise ConfigurationError("a worker needs tileiras: install cuKiln with its `worker` extra")
    builder = Builder(sandbox, toolkit, gpus)
    builders: dict[Stage, Builder] = {"frontend": builder, "assembler": builder}
    try:
        toolchain = describe_toolchain(toolkit, toolkit.identity())
        builder.with_remarks = makes_remarks(toolkit)
    except Failure as failure:
        raise ConfigurationError(f"{toolkit.program} does not work: {failure.log}") from failure
    except OSError as error:
        raise ConfigurationError(f"{toolkit.program} could not be started: {error}") from error
    includes = b""
    if nvrtc := find_nvrtc():
        builders["nvrtc"] = Builder(sandbox, nvrtc, gpus)
        toolchain = toolchain._replace(nvrtc=nvrtc.identity())
        includes = canonical_json(index_toolkit(nvrtc))
    return builders, toolchain, includes

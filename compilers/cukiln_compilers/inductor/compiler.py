"""torch.compile as a Compiler, which only clients run. The server never looks into a pickle."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from cukiln_compilers.compiler import UnchangeableCompiler, check_outputs
from cukiln_compilers.inductor import InductorReason
from cukiln_compilers.inductor.request import OUTPUTS, ROUTE, InductorRequest
from cukiln_core.entries import Entry, OutputEntry
from cukiln_core.toolchains import Toolchain

if TYPE_CHECKING:
    from cukiln_compilers.diagnosis import Diagnosis, Farm
    from cukiln_compilers.differences import Difference

_MAX_SHOWN = 80


class Inductor(UnchangeableCompiler[InductorRequest]):
    stage, route, program = "inductor", ROUTE, "torch.compile"
    request_type = InductorRequest
    schema = f"{__package__}.schema:InductorBody"
    name_in_misses = "PyTorch"
    why_unchangeable = "only the program can run torch.compile in another way"
    takes_timeout = False
    is_checked_by_client = True
    reasons: Sequence[InductorReason] = (*InductorReason,)
    reasons_outside_hit_rate = frozenset(InductorReason)
    reasons_without_upload = (InductorReason.NOT_UPLOADED,)

    def export_variables(self, scratch: str, shares_graphs: bool) -> Mapping[str, str]:
        """Gives Inductor an empty cache for the export.

        Whatever Inductor took from its own cache would be left out of the bundle.

        A program may choose that folder itself, so its graphs must hold no kernels either. A shared
        graph keeps them, since it goes into the bundle, and this setting is in its key.
        """
        unbundled = {"TORCHINDUCTOR_BUNDLE_TRITON_INTO_FX_GRAPH_CACHE": "0"}
        return {"TORCHINDUCTOR_CACHE_DIR": f"{scratch}/inductor"} | (
            {} if shares_graphs else unbundled
        )

    def objection_to_bundle(self, toolchains: Sequence[Toolchain]) -> str | None:
        from cukiln_compilers.inductor.install import find_package, pytorch_at

        if not (package := find_package()):
            return None
        theirs, toolkit = (
            {each.compilers.get(self.stage) for each in toolchains},
            pytorch_at(package),
        )
        is_ours = toolkit and toolkit.identity() in theirs
        return None if is_ours else "another PyTorch than this machine's"

    def diagnose_workers(self, farm: "Farm") -> "Iterator[Diagnosis]":
        from cukiln_compilers.inductor.doctor import diagnose

        yield from diagnose(farm)

    def check_upload(self, request: InductorRequest, entry: Entry) -> None:
        assert isinstance(entry, OutputEntry)
        check_outputs(entry, OUTPUTS[request.kind])

    def facts(self, request: InductorRequest) -> dict[str, str]:
        return {"Options": request.kind}

    def sources(self, request: InductorRequest) -> dict[str, str]:
        return {"Key": "\n".join(f"{name}: {fact}" for name, fact in request.facts.items())}

    def are_comparable(self, old: InductorRequest, new: InductorRequest) -> bool:
        return old.kind == new.kind

    def differences(self, old: InductorRequest, new: InductorRequest) -> "list[Difference]":
        from cukiln_compilers.differences import Difference

        found = [
            Difference("options", f"{name} {_change(before, after)}")
            for name in {**new.facts, **old.facts}
            if (before := old.facts.get(name, "none")) != (after := new.facts.get(name, "none"))
        ]
        if old.subject != new.subject:
            found.append(Difference("source", "its code, inputs or settings changed"))
        unseen = (why for why in new.rejected if why not in old.rejected)
        return found + [Difference("signature", f"an earlier entry {why}") for why in unseen]


def _change(before: str, after: str) -> str:
    is_digest = re.search("[0-9a-f]{32}", f"{before} {after}")
    return "changed" if is_digest else f"{before[:_MAX_SHOWN]} → {after[:_MAX_SHOWN]}"


COMPILER = INDUCTOR = Inductor()

"""Says in plain words how two requests for one Triton kernel differ."""

import re
from collections.abc import Iterator

from cukiln_compilers.differences import Difference, same, shown
from cukiln_compilers.triton.locations import without_locations
from cukiln_compilers.triton.request import TritonRequest


def of_triton_requests(old: TritonRequest, new: TritonRequest) -> Iterator[Difference]:
    signatures = {_signature(old.ir), _signature(new.ir)}
    # With other parameters, it is an edit or another kernel of the same name.
    if len(signatures) > len({each.count("%") for each in signatures}):
        yield Difference("signature", "the type or alignment of an argument changed")
    elif without_locations(old.ir) != without_locations(new.ir):
        yield Difference("source", "the IR changed, by an edit or a constexpr")
    elif old.ir != new.ir:
        yield Difference("lines", "only line numbers or paths moved")
    elif old.files != new.files:
        yield Difference("lines", "only the time or size of a source file changed")
    if old.stages != new.stages:
        yield Difference("options", f"stages {'/'.join(old.stages)} → {'/'.join(new.stages)}")
    if old.own_files != new.own_files:
        yield Difference("toolchain", "its own ptxas or libraries changed")
    before, after = old.options | old.variables, new.options | new.variables
    # Most pairs are alike, and a miss is compared with many earlier requests.
    for name in () if same(before, after) else sorted(before.keys() | after.keys()):
        if not same(was := before.get(name), now := after.get(name)):
            yield Difference("options", f"{name} {shown(was)} → {shown(now)}")


def _signature(ir: str) -> str:
    found = re.search(r"tt\.func public .*", ir)
    return re.sub(r"#loc\d*", "", without_locations(found[0])) if found else ""

"""Says in plain words how two requests for one Triton kernel differ."""

import re
from collections.abc import Iterator

from cukiln_compilers.differences import Difference, same, shown
from cukiln_compilers.triton.locations import without_locations
from cukiln_compilers.triton.request import TritonRequest
from cukiln_core.values import Json


def of_triton_requests(old: TritonRequest, new: TritonRequest) -> Iterator[Difference]:
    signatures = {_signature(old.ir), _signature(new.ir)}
    # With other parameters, it is an edit or another kernel of the same name.
    is_retyped = len(signatures) > len({each.count("%") for each in signatures})
    if is_retyped or without_locations(old.ir) != without_locations(new.ir):
        named = (
            [*_of_facts(old.kernel_facts, new.kernel_facts)]
            if old.kernel_facts and new.kernel_facts
            else []
        )
        yield from named
        if is_retyped:
            yield Difference("signature", "the type or alignment of an argument changed")
        elif not named:
            yield Difference("source", "the kernel, or something that it reads, changed")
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


def _of_facts(old: Json, new: Json) -> Iterator[Difference]:
    if old["text"] != new["text"]:
        yield Difference("source", "the kernel changed")
    before, after = old["constants"], new["constants"]
    for name in (name for name in after if before.get(name, after[name]) != after[name]):
        yield Difference("constant", f"constant `{name}` {before[name]} → {after[name]}")


def _signature(ir: str) -> str:
    found = re.search(r"tt\.func public .*", ir)
    return re.sub(r"#loc\d*", "", without_locations(found[0])) if found else ""

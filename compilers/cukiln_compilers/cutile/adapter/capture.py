"""Builds the source request for one call."""

from cukiln_compilers.cutile import CutileReason
from cukiln_compilers.cutile.adapter.calls import KernelCall, active_switches
from cukiln_compilers.cutile.adapter.capture import Describer
from cukiln_core.errors import CannotCache
from cukiln_compilers.cutile.adapter.snapshot import Reach, Snapshots
from cukiln_compilers.cutile.request import SourceRequest
from cukiln_compilers.paths import FileNames
from cukiln_core.mode import debug_info_of
from cukiln_core.errors import Reason
from cukiln_core.requests import Assembly
from cukiln_core.toolchains import CHECKS_VERSION, Toolchain
from cukiln_core.values import has_surrogates


def capture(
    call: KernelCall,
    assembly: Assembly,
    toolchain: Toolchain,
    names: FileNames,
    snapshots: Snapshots,
) -> tuple[SourceRequest, list[Reach]]:
    """Raises CannotCache unless the request holds all that the frontend could read."""
    describer = Describer(call.function, snapshots)
    hints = describer.value(call.hints_for_key())
    annotations = [[name, describer.value(node)] for name, node in call.named_parameters()]
    signatures = [
        {
            "parameters": [describer.value(parameter) for parameter in signature.parameters],
            "calling_convention": signature.calling_convention.code,
            "symbol": signature.symbol,
        }
        for signature in call.signatures
    ]
    functions = describer.functions()
    locations = None
    if debug_info_of(assembly.mode) != "none" or call.policy:
        locations = [[names.name(snapshot.file), snapshot.line] for _, snapshot in functions]
    request = SourceRequest(
        assembly=assembly,
        frontend=toolchain.frontend,
        python=toolchain.python,
        bytecode_version=call.bytecode_version or toolchain.bytecode_version,
        switches=active_switches(),
        hints=hints,
        annotations=annotations,
        signatures=signatures,
        functions=[described for described, _ in functions],
        enums=describer.enums,
        locations=locations,
        checks=call.policy and call.policy.to_json() | {"version": CHECKS_VERSION},
    )
    if has_surrogates(request.to_json()):
        raise CannotCache(CutileReason.UNSENDABLE_VALUE, "a string that holds a surrogate")
    return request, describer.reaches


def with_project_names(request: SourceRequest, names: FileNames) -> SourceRequest | None:
    """The request as release 1 would have made it, if that is another."""
    if not (request.locations and names.has_project_names):
        return None
    paths = names.real_paths
    return request._replace(
        locations=[[names.project_name(paths[n]), at] for n, at in request.locations]
    )

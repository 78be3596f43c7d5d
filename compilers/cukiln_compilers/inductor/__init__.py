"""torch.compile's graphs, and what Inductor has tuned. Only programs can make these.

A graph is shared at the earliest level whose key is whole for it:

    trace    skips all that follows Dynamo. It is AOTAutograd's entry, and leads to the graphs
    graph    skips Inductor. It is an entry of the FX graph cache, with its cubins
    kernel   skips Triton or the C++ compiler. Other folders serve these

A key is PyTorch's own, and facts about all that PyTorch's leaves out. Code that is not PyTorch's
could read anything, so no key is whole for a level at which such code may run.
"""

from enum import StrEnum


class InductorReason(StrEnum):
    # The trace is made at every start.
    CUSTOM_OP = "graph calls a custom op"
    OWN_FUNCTION = "graph calls the program's own code"
    TENSOR_SUBCLASS = "graph takes a tensor subclass"
    CONSTANT = "graph holds a constant or a module"
    MUTATED_ALIAS = "graph changes inputs that may overlap"
    UNSHARED_GRAPH = "trace leads to a graph that is not shared"
    NEVER_SAVED = "trace not saved, as when backward never runs"
    # The trace, or the graph too, depending on where the code runs.
    OWN_KERNEL = "graph calls the program's Triton kernel"
    EXTENDED = "custom pass, decomposition or lowering"
    PATCHED = "PyTorch is patched"
    # Both are made at every start.
    RANKS_COMMUNICATE = "ranks communicate while they compile"
    NOT_CACHEABLE = "PyTorch does not cache this graph"
    LOCAL_FILES = "graph names this machine's files"
    TOO_LARGE = "graph too large to share"
    # PyTorch uses its own caches.
    UNKNOWN_PYTORCH = "unknown PyTorch"
    OTHER_DEVICE = "graph for another kind of device"
    REMOTE_CACHE_ON = "the program uses PyTorch's remote cache"
    REMOTE_CACHE_OFF = "the program turned remote caches off"
    # The result is kept on this machine, or was made elsewhere too.
    NOT_UPLOADED = "made here, with no right to upload"
    MADE_TWICE = "made here and elsewhere at once"

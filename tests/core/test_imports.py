import graphlib

import grimp
import pytest

PACKAGES = ("compilers", "core", "migrations", "server", "store", "worker")


@pytest.mark.quick
def test_no_module_is_in_an_import_cycle():
    """Imports inside functions count, and so do those that are only for type checking."""
    graph = grimp.build_graph("cukiln", *(f"cukiln_{name}" for name in PACKAGES), cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len([*graphlib.TopologicalSorter(imports).static_order()]) > 300

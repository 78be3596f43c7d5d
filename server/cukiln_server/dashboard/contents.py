"""What an entry's page says of the stored bytes."""

from typing import get_args

from cukiln_compilers.checks.report import Findings, Placement
from cukiln_core.cubin import register_counts
from cukiln_core.entries import CachedResult
from cukiln_server.db.tables import Row


def contents_of(cached: CachedResult) -> Row:
    source, cubin = cached.source, cached.cubin
    findings = source.findings if source else None
    reports = [Findings.from_json(found, {}).report for found in findings or ()]
    return {
        "flags": cubin.flags,
        "log": cubin.log,
        "registers": max(register_counts(cubin.cubin), default=None),
        "load_check": cubin.load_check,
        "checks": [
            {name: getattr(report, name) for name in get_args(Placement)} for report in reports
        ],
        "bytecode_bytes": len(source.bytecode) if source else None,
        "stored_bytes": len(cached.to_bytes()),
    }

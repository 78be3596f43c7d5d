"""What programs rely on. The two pinned files may gain lines, and must never lose one."""

import json
import re
from pathlib import Path

import pytest

from tests.frozen import surface

pytestmark = pytest.mark.quick

HERE = Path(__file__).parent
PINNED = set((HERE / "surface.txt").read_text().splitlines())


def test_no_name_command_flag_or_variable_has_gone():
    assert PINNED - set(surface.lines()) == set()


def test_nothing_has_become_public_by_accident():
    assert set(surface.lines()) - PINNED == set(), "add it to surface.txt, for good"


def test_the_api_is_as_pinned(service):
    spec = service.http.get("/openapi.json").json()
    assert surface.contract_of(spec) == json.loads((HERE / "openapi.json").read_text())


def test_the_metrics_and_their_labels_are_as_pinned(service):
    text = service.http.get("/metrics").text
    assert set(re.findall(r"^# TYPE (\S+ \w+)", text, re.M)) == {
        *(f"cukiln_{name}_total counter" for name in ("requests", "reasons", "misses", "runs")),
        *(f"cukiln_{name}_total counter" for name in ("failed_runs", "saved_seconds", "evictions")),
        "cukiln_uploads_total counter",
        *(f"cukiln_{name} gauge" for name in ("cubins", "workers", "slots", "gpus", "jobs")),
        *("cukiln_cache_bytes gauge", "cukiln_cache_limit_bytes gauge"),
        *("cukiln_store_bytes gauge", "cukiln_store_limit_bytes gauge"),
        "cukiln_request_seconds histogram",
        "cukiln_up gauge",
    }
    for sample in ('requests_total{outcome="hit"}', 'runs_total{stage="nvrtc"}', "jobs{stage="):
        assert f"\ncukiln_{sample}" in text

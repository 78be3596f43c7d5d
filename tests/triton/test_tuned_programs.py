"""Autotuned programs that are built from parts, with stock Triton as the oracle."""

import json
import os

import pytest

from tests.support import tuned_programs
from tests.support.kernels import new_number
from tests.support.network import Relay

SEED, MIXTURES = (
    int(os.environ.get(name, usual)) for name, usual in (("TEST_SEED", 22), ("TEST_MIXTURES", 12))
)


def only(kinds, notes):
    return [note for note in notes if note[1] in kinds]


def printed(ran):
    return [line for line in ran.output.splitlines() if line.startswith("compiling")]


@pytest.mark.usefixtures("real_paths")
def test_results_errors_and_launches_are_stocks(triton, gpu, farm, tmp_path):
    chosen, paths = tuned_programs.choices(SEED, MIXTURES), []
    for at, parts in enumerate(chosen):
        paths.append(path := tmp_path / f"tuned{at}.py")
        path.write_text(tuned_programs.source_of(parts, new_number()))
    given = gpu | {"PROGRAMS": json.dumps([*map(str, paths)])}
    # Triton's cache would give one program the kernel of another, after an error in its hash.
    uncached = {"CUKILN_FRONTENDS": "cutile", "TRITON_ALWAYS_COMPILE": 1}
    finish_stock = triton.start(tuned_programs.RUNNER, **given | uncached)
    with Relay(farm.port) as relay:
        relay.delay = 0.03  # so that no compile is too quick to send its sweep ahead
        ours = triton.run(tuned_programs.RUNNER, CUKILN_URL=relay.url, **given)
    stock = finish_stock()
    assert len(stock.said) == len(chosen), stock.errors
    for parts, our_notes, stock_notes in zip(chosen, ours.said, stock.said, strict=True):
        assert our_notes == stock_notes, parts
    assert printed(ours) == printed(stock) != []
    assert ours.outcomes.keys() == {"compiled"}

    # Sharing leaves out launches, but no result, error or collective.
    seen = ("result", "error", "collective")
    for outcome in ("recorded", "shared"):
        sharing = triton.run(tuned_programs.RUNNER, "--share-tuning", **given)
        for parts, our_notes, stock_notes in zip(chosen, sharing.said, stock.said, strict=True):
            assert only(seen, our_notes) == only(seen, stock_notes), (outcome, parts)
            last_launch = only(["launch"], our_notes)[-1:]
            if only(["result"], stock_notes):
                assert last_launch == only(["launch"], stock_notes)[-1:], (outcome, parts)
        assert sharing.tuning[outcome] > 10
        assert sum(sharing.tuning_reasons.values()) == sharing.tuning["not_recorded"]

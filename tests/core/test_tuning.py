import pytest

from cukiln_core.tuning import FailedConfig, LocalRecord, Timing, TuningRecord

pytestmark = pytest.mark.quick

KEY = "b" * 64
RECORD = TuningRecord(
    "kernel", "a" * 64, 2, 1, [Timing(1, 2.5, 5, 0.1)], [FailedConfig(0, "ValueError", "no")], 0.5
)


def test_a_local_record_is_read_back_only_whole_and_under_its_own_key():
    stored = (local := LocalRecord(RECORD, 1.0, True)).to_bytes(KEY)
    assert LocalRecord.from_bytes(stored, KEY) == local
    assert LocalRecord.from_bytes(stored, "c" * 64) is None
    for at in range(len(stored)):
        assert LocalRecord.from_bytes(stored[:at], KEY) is None
        assert LocalRecord.from_bytes(stored[:at] + b"\xff" + stored[at + 1 :], KEY) is None


@pytest.mark.parametrize(
    "changes",
    [
        {"best": 0},
        {"best": -1},
        {"best": True},
        {"best": 1.0},
        {"configs": 3},
        {"configs": 10**12},
        {"failures": [[1, "ValueError", "no"]]},
        {"failures": [[0, None, "no"]]},
        {"timings": [[1, float("nan"), 5, 0.1]]},
        {"timings": [[1, 2.5]]},
        {"timings": None},
        {"seconds": "long"},
    ],
    ids=str,
)
def test_a_malformed_record_is_refused(changes):
    assert TuningRecord.from_json(RECORD.to_json() | {"from a later release": 1}) == RECORD
    with pytest.raises(ValueError, match="tuning record"):
        TuningRecord.from_json(RECORD.to_json() | changes)

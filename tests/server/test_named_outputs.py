"""The server records, describes and compares an entry that has no output called "cubin"."""

import hashlib

import pytest

from cukiln_core.entries import CachedResult, OutputEntry, encode_entry
from cukiln_core.requests import key_of
from cukiln_server.dashboard.entries import contents_of
from cukiln_server.db.requests import request_row
from cukiln_server.maintenance.verify import _differences
from cukiln_store.shared_cache import Stored
from tests.support.entries import ASSEMBLY, bytecode_request

pytestmark = pytest.mark.quick

REQUEST = bytecode_request()
OUTPUTS = {"object": b"code", "listing": b"a listing"}
ENTRY = OutputEntry(key_of(REQUEST), ASSEMBLY, [], "", 1.0, OUTPUTS)


def test_the_record_has_the_size_and_digest_of_the_main_output():
    row = request_row(REQUEST, ENTRY, ENTRY, 0.0)
    assert (row["cubin_bytes"], row["cubin_sha256"]) == (4, hashlib.sha256(b"code").hexdigest())


def test_the_dashboard_lists_the_outputs():
    contents = contents_of(CachedResult.from_bytes(encode_entry(ENTRY), ENTRY.key), None)
    assert (contents["outputs"], contents["registers"]) == (["object", "listing"], None)


@pytest.mark.parametrize(
    ("outputs", "named"),
    [
        (OUTPUTS, []),
        (OUTPUTS | {"listing": b"another"}, ["listing"]),
        ({"listing": b"a listing"}, ["object"]),
        (OUTPUTS | {"more": b""}, ["more"]),
        (OUTPUTS | {"extras": b"remarks"}, []),  # this compiler says that these may differ
    ],
)
def test_verifying_names_each_output_that_differs(outputs, named):
    built, stored = (
        Stored(entry=entry, encoded=encode_entry(entry))
        for entry in (ENTRY, ENTRY._replace(outputs=outputs))
    )
    assert _differences(REQUEST, built, [stored]) == named

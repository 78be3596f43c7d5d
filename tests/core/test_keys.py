import dataclasses
import hashlib

import pytest

from cukiln_core.keys import HARMLESS_FIELDS, key_of, key_parts
from cukiln_core.mode import MODES, Debug, Optimized
from cukiln_core.requests import Assembly, BytecodeRequest, SourceRequest
from cukiln_server import schemas

ASSEMBLY = Assembly("a" * 64, "sm_90", Optimized(3, True), False)
BYTECODE = BytecodeRequest(ASSEMBLY, b"\x7fTileIR\x00", "kernel")
SOURCE = SourceRequest(ASSEMBLY, "1.9.0", "3.11", "13.5", [], None, [], [], [], [], None)
OTHER_VALUES = {
    "assembler": "b" * 64,
    "target": "sm_100",
    "mode": Debug(),
    "memcheck": True,
    "bytecode": b"\x7fTileIR\x00\x01",
    "kernel": "other",
    "frontend": "1.8.1",
    "python": "3.12",
    "bytecode_version": "13.4",
    "switches": ["CUDA_TILE_TESTING_DISABLE_DIV"],
    "hints": 1,
    "annotations": [["x", None]],
    "signatures": [{}],
    "functions": [{}],
    "enums": [{}],
    "locations": [],
}
PINNED = {
    "O0": (
        "4efa1c62dcd293b740f8b11f8c19a0e68039b5cca6bc374a863114f6723f6d1c",
        "b641e76e81375006e7fa08eec6c403fff02f4223eb495ef6b19f931be040deee",
    ),
    "O0+line": (
        "8fefe104fb455f1b194d406cac3eae296782bc38bc2b9d418fb0ab9e40d8ab30",
        "23cde4e0ccb0ed175e84cbef09c601f361bb32f764bdc9fd3dc3d320b23d7f8a",
    ),
    "O1": (
        "7e39c48efbf16162faa4d1435b5c9d26fe358a172193d577acaf837bc3d3ce08",
        "1bf2190c01f3aae003cc25c688766935a0f91714f790c97ec16317f36f8ca1a4",
    ),
    "O1+line": (
        "b4d36d86be11b16961221d69f1fcb850b161f6f48ece141c6bf9189dc816a957",
        "875128d8ed52e0cb8854c4befde8a57f21af14b383fa8ae526c88c0330ae686b",
    ),
    "O2": (
        "bcea209a88519c4983f662aafec4f6f0703a39d1cd2cdf4080a8d0fb79bfbd05",
        "7068d799277ab3708fcd82e86da5648ae495b8bb232bd506defe37014118e57d",
    ),
    "O2+line": (
        "1ddc14cc54d6e3efd67f0ddbd58433e4119b9237236fc4fdadc73d2c236e6a7b",
        "3b6c01a300aebff77813036fcec591d708b8c37fc90d8a04f1498d01ca5afef0",
    ),
    "O3": (
        "fee6365d818237ef283d15a5d66c6a1fad1e1d4acb75e248b6f674809a7dbca4",
        "2fcb2197ccb119277dda887b3e14b8000642b11cdef318a6941b69cd50c1ba8d",
    ),
    "O3+line": (
        "bfa20c04ecb679e37ad936ab3a494d2ce87aa8ef9745cca78bce2fef76ace376",
        "f1b9da1a62faa053b8216c5e0a99cf742afb4050a371818aa2d9d6d2a704f06f",
    ),
    "debug": (
        "3eb76e3acc32d7c0ca72f0b65c02a0f7cc1283e05c1a5b5cbc72d1e6127f7cb8",
        "07bacf83033263823138e2bc0b45cbea3f4c2320c2cf769f99fe28955e26bcdb",
    ),
}


def field_names(request):
    fields = dataclasses.fields(request) + dataclasses.fields(Assembly)
    return [field.name for field in fields if field.name != "assembly"]


def changed(request, name, value):
    if hasattr(ASSEMBLY, name):
        name, value = "assembly", dataclasses.replace(ASSEMBLY, **{name: value})
    return dataclasses.replace(request, **{name: value})


@pytest.mark.parametrize("original", [SOURCE, BYTECODE], ids=["source", "bytecode"])
def test_each_field_changes_the_key_or_is_listed_as_harmless(original):
    """Case 4. A new field fails here until it is given another value above."""
    assert {"kernel"} == HARMLESS_FIELDS
    for name in field_names(original):
        edited = changed(original, name, OTHER_VALUES[name])
        assert (key_of(edited) == key_of(original)) == (name in HARMLESS_FIELDS), name
        assert type(original).from_json(edited.to_json()) == edited


def test_the_server_accepts_exactly_the_fields_that_are_keyed():
    assert set(schemas.SourceBody.model_fields) == set(field_names(SOURCE))
    assert set(schemas.BytecodeBody.model_fields) == set(field_names(BYTECODE))


def test_a_key_is_the_hash_of_its_named_parts_with_their_lengths():
    parts = [
        ("assembler", b'"' + b"a" * 64 + b'"'),
        ("bytecode", b'"f1RpbGVJUgA="'),
        ("key_version", b"1"),
        ("memcheck", b"false"),
        ("mode", b'"O3+line"'),
        ("route", b'"bytecode"'),
        ("target", b'"sm_90"'),
    ]
    pieces = [piece for name, content in parts for piece in (name.encode(), content)]
    hashed = b"".join(len(piece).to_bytes(8, "big") + piece for piece in pieces)
    assert key_parts(BYTECODE) == parts
    assert key_of(BYTECODE) == hashlib.sha256(hashed).hexdigest()


@pytest.mark.parametrize("name", MODES)
def test_keys_are_pinned_for_every_mode(name):
    keys = tuple(key_of(changed(request, "mode", MODES[name])) for request in (SOURCE, BYTECODE))
    assert keys == PINNED[name]

import hashlib

import pytest

from cukiln_compilers.all_compilers import COMPILERS
from cukiln_compilers.cutile.request import SourceRequest
from cukiln_compilers.nvrtc.request import NvrtcRequest
from cukiln_compilers.tileiras.request import BytecodeRequest
from cukiln_core.mode import MODES, Debug, Optimized
from cukiln_core.requests import HARMLESS_FIELDS, Assembly, key_of, key_parts

pytestmark = pytest.mark.quick

ASSEMBLY = Assembly("a" * 64, "sm_90", Optimized(3, True), False)
BYTECODE = BytecodeRequest(ASSEMBLY, b"\x7fTileIR\x00", "kernel")
SOURCE = SourceRequest(ASSEMBLY, "1.9.0", "3.11", "13.5", [], None, [], [], [], [], None, None)
NVRTC = NvrtcRequest(ASSEMBLY, "", None, [], {}, [], [], {}, "")
OTHER_VALUES = {
    "source": " ",
    "std": "c++20",
    "extra": ["-w"],
    "headers": {"a": ""},
    "name_expressions": ["k"],
    "include_folders": ["0"],
    "files": {"0/a": ""},
    "nonce": "1",
    "compiler": "b" * 64,
    "target": "sm_100",
    "mode": Debug(),
    "memcheck": True,
    "host": "aarch64",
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
    "checks": {"version": 1},
}
PINNED = {
    "O0": (
        "bb0180b51b59a6bf225dc4587eeb4a123fd44c80a3a5b875462efadff2457979",
        "b641e76e81375006e7fa08eec6c403fff02f4223eb495ef6b19f931be040deee",
    ),
    "O0+line": (
        "0e6989dbac034a0b8a09b74ebb96d7f08eb6931e3c60d57758737f2135173973",
        "23cde4e0ccb0ed175e84cbef09c601f361bb32f764bdc9fd3dc3d320b23d7f8a",
    ),
    "O1": (
        "5c26183969ad458166bdcce3eb876480b7eb370b3584525e0a3e9e15a5e9dbfd",
        "1bf2190c01f3aae003cc25c688766935a0f91714f790c97ec16317f36f8ca1a4",
    ),
    "O1+line": (
        "50896ad54059f97bfab100d5a4cf8166b782b6e99824570ca683d3228618156d",
        "875128d8ed52e0cb8854c4befde8a57f21af14b383fa8ae526c88c0330ae686b",
    ),
    "O2": (
        "8f1d0eb0de3a5d757d28f24271eeda75d59e4d8d76eeb37da85ed8555f70a1fe",
        "7068d799277ab3708fcd82e86da5648ae495b8bb232bd506defe37014118e57d",
    ),
    "O2+line": (
        "37930dc6325e876b5e700d024d4619d1009dba7a2c84de7016892a968918fc70",
        "3b6c01a300aebff77813036fcec591d708b8c37fc90d8a04f1498d01ca5afef0",
    ),
    "O3": (
        "518457dfea3710e689f0450d9aa6b68725990bf7b59ea2313a91d4e2c87d9504",
        "2fcb2197ccb119277dda887b3e14b8000642b11cdef318a6941b69cd50c1ba8d",
    ),
    "O3+line": (
        "746c06a4f945ffc2a52ed49c460200408448da6accce2a3bcecf23c372af45f6",
        "f1b9da1a62faa053b8216c5e0a99cf742afb4050a371818aa2d9d6d2a704f06f",
    ),
    "debug": (
        "3ede3d1df753b27a2afc0a1f56496941588170544660c5fd301ba3288468cbf6",
        "07bacf83033263823138e2bc0b45cbea3f4c2320c2cf769f99fe28955e26bcdb",
    ),
}


def field_names(request):
    return [name for name in request._fields + Assembly._fields if name != "assembly"]


def member_names(request):
    return {"assembler" if name == "compiler" else name for name in field_names(request)}


def changed(request, name, value):
    if hasattr(ASSEMBLY, name):
        name, value = "assembly", ASSEMBLY._replace(**{name: value})
    return request._replace(**{name: value})


@pytest.mark.parametrize("original", [SOURCE, BYTECODE, NVRTC], ids=lambda request: request.route)
def test_each_field_changes_the_key_or_is_listed_as_harmless(original):
    """A new field fails here until it is given another value above."""
    assert {"kernel", "kernel_facts"} == HARMLESS_FIELDS
    for name in field_names(original):
        edited = changed(original, name, OTHER_VALUES[name])
        assert (key_of(edited) == key_of(original)) == (name in HARMLESS_FIELDS), name
        assert type(original).from_json(edited.to_json()) == edited


def test_the_server_accepts_exactly_the_fields_that_are_keyed():
    assert set(COMPILERS["frontend"].request_model().model_fields) == member_names(SOURCE)
    assert set(COMPILERS["assembler"].request_model().model_fields) == member_names(BYTECODE)
    assert set(COMPILERS["nvrtc"].request_model().model_fields) == member_names(NVRTC) - {"host"}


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

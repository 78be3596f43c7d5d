import hashlib
import json
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cukiln_compilers.cubin import is_whole_cubin
from cukiln_compilers.tileiras.request import flags_of
from cukiln_core.entries import (
    CachedResult,
    IntermediateEntry,
    OutputEntry,
    check_entry,
    decode_entry,
    encode_entry,
)
from cukiln_core.errors import DamagedEntry
from cukiln_core.limits import MAX_OUTPUT_BYTES
from cukiln_core.mode import MODES, Debug
from cukiln_core.requests import Assembly
from tests.support.kernels import export

pytestmark = pytest.mark.quick

ASSEMBLY = Assembly("a", "sm_90", Debug(), False)
OUTPUTS = {"object": b"\ncode\0" * 1000, "empty": b"", "listing.txt": b"two\nlines"}
FINAL = OutputEntry("c", ASSEMBLY, ["-g"], "a note", 0.5, OUTPUTS)
DETAILS = {"symbols": ["k"], "warnings": [], "reached": [0], "findings": None}
FIRST = IntermediateEntry("s", ASSEMBLY, "c", 0.25, b"bytecode", DETAILS)
FLAGS = {
    "O0": '"0"',
    "O1": '"1"',
    "O2": '"2"',
    "O3": '"3"',
    "O0+line": '"0","--lineinfo"',
    "O1+line": '"1","--lineinfo"',
    "O2+line": '"2","--lineinfo"',
    "O3+line": '"3","--lineinfo"',
    "debug": '"0","--device-debug"',
}


def sealed(kind, header, payload, version=1):
    sizes = len(header).to_bytes(4, "big") + len(payload).to_bytes(4, "big")
    body = b"KILN" + bytes([version]) + kind + sizes + header + payload
    return body + hashlib.sha256(body).digest()


def with_outputs(listed, payload, kind=b"O"):
    header = {"assembly": ASSEMBLY.to_json(), "key": "c", "flags": [], "log": "", "seconds": 1}
    header |= {} if listed is None else {"outputs": listed}
    return sealed(kind, json.dumps(header).encode(), zlib.compress(payload))


@pytest.mark.parametrize("name", MODES)
def test_entry_bytes_are_pinned_for_every_mode(name):
    assembly = Assembly("a", "sm_90", MODES[name], False)
    start = f'{{"assembly":{{"assembler":"a","memcheck":false,"mode":"{name}","target":"sm_90"}},'
    final = f'"flags":["--gpu-name","sm_90","--opt-level",{FLAGS[name]}],"key":"c","log":"",'
    final += '"outputs":[["z",3],["a",4]],"seconds":0.5}'
    first = '"bytecode_key":"c","findings":null,"key":"s","reached":[0],"seconds":0.5,'
    first += '"symbols":["k"],"warnings":[]}'
    payload = zlib.compress(b"payload")
    entry = OutputEntry("c", assembly, flags_of(assembly), "", 0.5, {"z": b"pay", "a": b"load"})
    assert encode_entry(entry) == sealed(b"O", (start + final).encode(), payload)
    entry = IntermediateEntry("s", assembly, "c", 0.5, b"payload", DETAILS)
    assert encode_entry(entry) == sealed(b"S", (start + first).encode(), payload)


def test_a_cached_result_comes_back_whole_and_compressed():
    encoded = encode_entry(FIRST) + encode_entry(FINAL)
    cached = CachedResult.from_bytes(encoded, "s")
    assert (cached.intermediate, cached.final) == (FIRST, FINAL)
    assert cached.final.main_output == OUTPUTS["object"]
    assert len(encoded) < len(OUTPUTS["object"]) / 4


@given(st.dictionaries(st.text("aZ0_", min_size=1, max_size=8), st.binary()))
def test_any_outputs_come_back_in_their_order(outputs):
    entry = decode_entry(encode_entry(FINAL._replace(outputs=outputs)), "c")
    assert [*entry.outputs.items()] == [*outputs.items()]


@pytest.mark.parametrize("extras", [b"", b'{"ptx":""}'])
def test_an_entry_of_kind_c_opens_as_a_cubin_and_extras(extras):
    stored = with_outputs(None, extras + b"\ncu\nbin", kind=b"C")
    final = CachedResult.from_bytes(encode_entry(FIRST) + stored, "s").final
    assert [*final.outputs.items()] == [("cubin", b"cu\nbin"), ("extras", extras)]


@pytest.mark.parametrize("name", ["", "..", "../a", "/a", "a/b", "a\n", "-a", "é", "a" * 129])
def test_an_output_whose_name_is_no_plain_file_name_is_neither_written_nor_read(name):
    with pytest.raises(ValueError, match="plain file name"):
        encode_entry(FINAL._replace(outputs={name: b"abcd"}))
    with pytest.raises(DamagedEntry, match="plain file name"):
        check_entry(with_outputs([[name, 4]], b"abcd"), "c")


@pytest.mark.parametrize(
    "listed",
    [
        None,
        4,
        {},
        {"a": 4},
        [["a"]],
        [[1, 4]],
        [["a", 4], ["a", 4]],
        [["a", 5], ["b", -1]],
        [["a", 4.0]],
        [["a", "4"]],
        [["a", 3], ["b", True]],
        [["a", 2 * MAX_OUTPUT_BYTES], ["b", 1]],
    ],
    ids=str,
)
def test_a_malformed_list_of_outputs_is_damage_before_anything_is_unpacked(listed):
    with pytest.raises(DamagedEntry):
        check_entry(with_outputs(listed, b"abcd"), "c")


@pytest.mark.parametrize("listed", [[], [["a", 3]], [["a", 4], ["b", 1]]], ids=str)
def test_sizes_that_do_not_add_up_to_the_payload_are_damage(listed):
    with pytest.raises(DamagedEntry, match="add up"):
        decode_entry(with_outputs(listed, b"abcd"), "c")


def test_an_intermediate_entry_that_leads_to_another_is_damage():
    with pytest.raises(DamagedEntry, match="must lead to an output entry"):
        CachedResult.from_bytes(encode_entry(FIRST) + encode_entry(FIRST._replace(key="c")), "s")


def test_any_changed_or_missing_byte_is_damage():
    encoded = encode_entry(FIRST) + encode_entry(FINAL)
    for at in range(len(encoded)):
        for damaged in (encoded[:at], encoded[:at] + bytes([encoded[at] ^ 4]) + encoded[at + 1 :]):
            with pytest.raises(DamagedEntry):
                CachedResult.from_bytes(damaged, "s")


def test_an_entry_under_another_key_is_damage():
    with pytest.raises(DamagedEntry, match="another key"):
        decode_entry(encode_entry(FINAL), "d")


def test_a_later_format_is_a_miss():
    with pytest.raises(DamagedEntry, match="format 1"):
        decode_entry(sealed(b"C", b"{}", b"", version=2), "c")


@given(
    st.sampled_from([b"O", b"C", b"S", b"X"]),
    st.sampled_from([b"{}", b"[]", b"1", b"\xff"]),
    st.binary(),
)
def test_nonsense_with_a_right_checksum_is_damage(kind, header, payload):
    with pytest.raises(DamagedEntry):
        decode_entry(sealed(kind, header, payload), "c")


def test_no_shortened_cubin_passes_for_whole(cold):
    cubin = export(cold())
    assert is_whole_cubin(cubin)
    assert not any(is_whole_cubin(cubin[:size]) for size in range(len(cubin)))


def test_an_entry_says_whether_it_was_load_checked():
    usage = {"kernel": {"registers": 32, "shared_bytes": 0}}
    checked = FINAL._replace(load_check={"gpu": "H100", "driver": 13000, "functions": usage})
    assert decode_entry(encode_entry(checked), "c") == checked
    assert decode_entry(encode_entry(FINAL), "c").load_check is None

import hashlib
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cukiln_core.cubin import is_whole_cubin
from cukiln_core.entries import CachedResult, CubinEntry, SourceEntry, decode_entry, encode_entry
from cukiln_core.errors import DamagedEntry
from cukiln_core.mode import MODES, Debug
from cukiln_core.requests import Assembly
from tests.support.kernels import export

pytestmark = pytest.mark.quick

ASSEMBLY = Assembly("a", "sm_90", Debug(), False)
CUBIN = CubinEntry("c", ASSEMBLY, ASSEMBLY.flags, "a note", 0.5, b"cubin" * 1000)
SOURCE = SourceEntry(
    "s", ASSEMBLY, "c", ["symbol"], [["UserWarning", "hm"]], [0], None, 0.25, b"bytecode"
)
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


@pytest.mark.parametrize("name", MODES)
def test_entry_bytes_are_pinned_for_every_mode(name):
    assembly = Assembly("a", "sm_90", MODES[name], False)
    start = f'{{"assembly":{{"assembler":"a","memcheck":false,"mode":"{name}","target":"sm_90"}},'
    cubin = f'"flags":["--gpu-name","sm_90","--opt-level",{FLAGS[name]}],"key":"c","log":"",'
    cubin += '"seconds":0.5}'
    source = '"bytecode_key":"c","findings":null,"key":"s","reached":[0],"seconds":0.5,'
    source += '"symbols":["k"],"warnings":[]}'
    payload = zlib.compress(b"payload")
    assert encode_entry(CubinEntry("c", assembly, assembly.flags, "", 0.5, b"payload")) == sealed(
        b"C", (start + cubin).encode(), zlib.compress(b"\npayload")
    )
    assert encode_entry(
        SourceEntry("s", assembly, "c", ["k"], [], [0], None, 0.5, b"payload")
    ) == sealed(b"S", (start + source).encode(), payload)


def test_a_cached_result_comes_back_whole_and_compressed():
    encoded = encode_entry(SOURCE) + encode_entry(CUBIN)
    cached = CachedResult.from_bytes(encoded, "s")
    assert (cached.source, cached.cubin) == (SOURCE, CUBIN)
    assert len(encoded) < len(CUBIN.cubin) / 4


def test_any_changed_or_missing_byte_is_damage():
    encoded = encode_entry(SOURCE) + encode_entry(CUBIN)
    for at in range(len(encoded)):
        for damaged in (encoded[:at], encoded[:at] + bytes([encoded[at] ^ 4]) + encoded[at + 1 :]):
            with pytest.raises(DamagedEntry):
                CachedResult.from_bytes(damaged, "s")


def test_an_entry_under_another_key_is_damage():
    with pytest.raises(DamagedEntry, match="another key"):
        decode_entry(encode_entry(CUBIN), "d")


def test_a_later_format_is_a_miss():
    with pytest.raises(DamagedEntry, match="format 1"):
        decode_entry(sealed(b"C", b"{}", b"", version=2), "c")


@given(
    st.sampled_from([b"C", b"S", b"X"]), st.sampled_from([b"{}", b"[]", b"1", b"\xff"]), st.binary()
)
def test_nonsense_with_a_right_checksum_is_damage(kind, header, payload):
    with pytest.raises(DamagedEntry):
        decode_entry(sealed(kind, header, payload), "c")


def test_no_shortened_cubin_passes_for_whole(cold):
    cubin = export(cold())
    assert is_whole_cubin(cubin)
    assert not any(is_whole_cubin(cubin[:size]) for size in range(len(cubin)))


def test_a_cubin_entry_says_whether_it_was_load_checked():
    usage = {"kernel": {"registers": 32, "shared_bytes": 0}}
    checked = CUBIN._replace(load_check={"gpu": "H100", "driver": 13000, "functions": usage})
    assert decode_entry(encode_entry(checked), "c") == checked
    assert decode_entry(encode_entry(CUBIN), "c").load_check is None

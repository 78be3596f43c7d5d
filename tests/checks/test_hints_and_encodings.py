"""Hints and attributes, read back from real bytecode with tileirdisasm."""

import re
import subprocess
import sys

import cuda.tile as ct
import pytest

import cukiln
from cukiln import CompileOptions, SMHints
from cukiln_compilers.cutile.adapter.encodings import ENCODINGS, encoding_mismatches
from tests.support.checking import disassemble
from tests.support.kernels import HEADER, array, bytecode, export, signature, stock


def text_of(write, body, parameters="x", chosen=None, decorator="@ct.kernel", **options):
    kernel = write(f"{HEADER}{decorator}\ndef kernel({parameters}):\n    {body}\n").kernel
    return disassemble(export(kernel, chosen, "none", "tileir_bytecode", **options))


def line_with(text, word):
    [line] = [line for line in text.splitlines() if word in line]
    return line


COPY = "ct.store(x, (1,), ct.load(x, (0,), (16,){}))"


def test_options_win_over_the_kernels_entry_hints_field_by_field(write):
    hints = {"sm_90": SMHints(occupancy=2, num_worker_warps=8), "sm_100": SMHints(num_cta_in_cga=4)}
    cukiln.install(options=CompileOptions().hints(hints))
    decorator = "@ct.kernel(occupancy=ct.ByTarget(sm_90=7, sm_120=3, default=5))"
    text = text_of(write, COPY.format(""), decorator=decorator)
    by_target = dict(re.findall(r"(\w+) = \{(.*?)\}", line_with(text, "entry")))
    assert by_target == {
        "default": "occupancy = 5",
        "sm_90": "num_worker_warps_per_cta = 8, occupancy = 2",
        "sm_100": "num_cta_in_cga = 4",
        "sm_120": "occupancy = 3",
    }
    assert "hints" not in line_with(text, "load_view") + line_with(text, "store_view")


@pytest.mark.parametrize(
    ("given", "version", "written"),
    [
        (", latency=3", "13.5", "<default = {latency = 3}>"),
        (", latency=10, allow_tma=False", "13.5", "<default = {allow_tma = false, latency = 10}>"),
        (", allow_tma=True", "13.5", "<default = {}>"),
        (", latency=3", "13.2", "<sm_90 = {latency = 3}>"),
    ],
)
def test_an_access_carries_only_its_own_hints(write, given, version, written):
    cukiln.install(options=CompileOptions().hints({"sm_90": SMHints(occupancy=2)}))
    text = text_of(write, COPY.format(given), bytecode_version=version)
    assert re.search("optimization_hints = (<.*?>)", line_with(text, "load_view"))[1] == written
    assert "hints" not in line_with(text, "store_view")


def test_hints_reach_a_worker_and_equal_the_kernels_own(client, cold):
    kernel, options = cold(), CompileOptions().hints({"sm_90": SMHints(occupancy=2)})
    by_options = client.compile(kernel, signature(), "sm_90", options)
    own = kernel.replace_hints(occupancy=ct.ByTarget(sm_90=2))
    assert client.compile(own, signature(), "sm_90").key == by_options.key
    assert client.compile(kernel, signature(), "sm_90").key != by_options.key
    assert by_options.cubin == stock(own)


def test_empty_hints_and_absent_hints_are_one_key(client, cold):
    kernel, empty = cold(), kernel_options()
    keys = {client.compile(kernel, signature(), "sm_90", options).key for options in empty}
    spelled = kernel.replace_hints(occupancy=ct.ByTarget(), num_ctas=ct.ByTarget(default=None))
    assert keys == {client.compile(spelled, signature(), "sm_90").key}
    assert bytecode(spelled) == bytecode(kernel)
    assert not re.search("occupancy|num_cta|num_worker", disassemble(bytecode(kernel)))


def kernel_options():
    return None, CompileOptions().hints({}), CompileOptions().hints({"sm_90": SMHints()})


@pytest.mark.parametrize(
    ("mistake", "said"),
    [
        (lambda: SMHints(num_cta_in_cga=3), "num_cta_in_cga must be a power of two from 1 to 16"),
        (lambda: SMHints(num_cta_in_cga=32), "not 32"),
        (lambda: SMHints(occupancy=0), "occupancy must be from 1 to 32, not 0"),
        (lambda: SMHints(occupancy=True), "not True"),
        (lambda: SMHints(num_worker_warps=64), "num_worker_warps must be a power of two"),
        (lambda: CompileOptions().hints({"h100": SMHints()}), "like 'sm_90', not 'h100'"),
        (lambda: CompileOptions().hints({"sm_90": {"occupancy": 2}}), "must be SMHints"),
        (lambda: CompileOptions().hints(SMHints()), "a dictionary"),
    ],
)
def test_a_hint_out_of_range_is_refused(mistake, said):
    with pytest.raises(cukiln.ConfigurationError, match=said):
        mistake()


@pytest.mark.parametrize("latency", [0, 11])
def test_a_latency_out_of_range_raises_cuda_tiles_error(client, write, latency):
    body = COPY.format(f", latency={latency}")
    kernel = write(f"{HEADER}@ct.kernel\ndef kernel(x):\n    {body}\n").kernel
    with pytest.raises(ct.TileError, match="between 1 and 10"):
        client.compile(kernel, signature(), "sm_90")


def test_ready_made_bytecode_takes_no_hints(client, cold):
    options = CompileOptions().hints({"sm_90": SMHints(occupancy=2)})
    with pytest.raises(cukiln.ConfigurationError, match="ready-made"):
        client.compile_tileir(bytecode(cold()), "sm_90", options)


def rounded(function, mode, arguments="f, f"):
    return f"ct.{function}({arguments}, rounding_mode=ct.RoundingMode.{mode})"


def atomic(order="RELAXED", scope="DEVICE"):
    settings = f"memory_order=ct.MemoryOrder.{order}, memory_scope=ct.MemoryScope.{scope}"
    return f"ct.atomic_add(x, (0,), f, {settings})"


COMPARISONS = zip(
    ENCODINGS["comparison predicate"], ["==", "!=", "<", "<=", ">", ">="], strict=True
)
# An expression that makes each value, and how the disassembler prints it; it omits defaults.
PRODUCED = {
    **{("comparison predicate", n): (f"i {op} 3", f"cmpi {n} ") for n, op in COMPARISONS},
    ("comparison ordering", "ordered"): ("f < 3", "cmpf less_than ordered "),
    ("comparison ordering", "unordered"): ("f != 3", "cmpf not_equal unordered "),
    ("signedness", "signed"): ("i < 3", "cmpi .*, signed"),
    ("signedness", "unsigned"): ("i.astype(ct.uint32) < 3", "cmpi .*, unsigned"),
    ("rounding mode", "nearest_even"): (rounded("add", "RN"), r"addf \S+ \S+ +:"),
    ("rounding mode", "zero"): (rounded("add", "RZ"), "addf .*rounding<zero>"),
    ("rounding mode", "negative_inf"): (rounded("add", "RM"), "addf .*rounding<negative_inf>"),
    ("rounding mode", "positive_inf"): (rounded("add", "RP"), "addf .*rounding<positive_inf>"),
    ("rounding mode", "approx"): (rounded("truediv", "APPROX"), "divf .*rounding<approx>"),
    ("rounding mode", "full"): (rounded("truediv", "FULL"), "divf .*rounding<full>"),
    ("rounding mode", "nearest_int_to_zero"): ("f.astype(ct.int32)", r"ftoi \S+ signed +:"),
    ("rounding mode", "nearest_away"): (
        rounded("astype", "RA", "f, ct.tfloat32"),
        "ftof .*rounding<nearest_away>",
    ),
    ("overflow", "none"): ("i + i", r"addi \S+ \S+ +:"),
    ("memory ordering", "weak"): ("f", "load_view_tko weak "),
    **{
        ("memory ordering", name): (atomic(order=name.upper()), f"atomic_rmw_tko {name} ")
        for name in ENCODINGS["memory ordering"][1:]
    },
    ("memory scope", "tl_blk"): (atomic(scope="BLOCK"), "atomic_rmw_tko relaxed tl_blk "),
    ("memory scope", "device"): (atomic(scope="DEVICE"), "atomic_rmw_tko relaxed device "),
    ("memory scope", "sys"): (atomic(scope="SYS"), "atomic_rmw_tko relaxed sys "),
}


@pytest.mark.parametrize("value", PRODUCED, ids=" ".join)
def test_each_value_that_a_kernel_can_produce_reads_back(write, value):
    expression, printed = PRODUCED[value]
    body = "f, i = ct.load(x, (0,), ()), ct.load(y, (0,), ()); "
    body += f"ct.store(x, (1,), ({expression}).astype(ct.float32))"
    assert re.search(printed, text_of(write, body, "x, y", signature(array(), array(ct.int32))))


def test_only_the_overflow_promises_cannot_be_produced():
    from pathlib import Path

    table = {(attribute, name) for attribute, names in ENCODINGS.items() for name in names}
    assert len(table) == 30
    assert table - set(PRODUCED) == {("overflow", name) for name in ENCODINGS["overflow"][1:]}
    frontend = "".join(path.read_text() for path in Path(ct.__file__).parent.rglob("*.py"))
    assert set(re.findall(r"IntegerOverflow\.(\w+)", frontend)) == {"NONE"}


def test_a_worker_whose_frontend_disagrees_refuses_to_serve():
    assert encoding_mismatches() == []
    code = """
import enum, sys
from cuda.tile._bytecode import encodings
encodings.Signedness = enum.Enum("Signedness", {"Signed": b"\\0", "Unsigned": b"\\1"})
from cukiln._cli.main import main
main()
"""
    urls = [f"--redis-{which}-url=unix:///nonexistent" for which in ("cache", "queue")]
    ran = subprocess.run(
        [sys.executable, "-c", code, "worker", *urls], capture_output=True, text=True
    )
    assert ran.returncode == 2
    assert "signedness unsigned is 1, not 0" in ran.stderr

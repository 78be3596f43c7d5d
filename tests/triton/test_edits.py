"""Edits anything that a kernel can reach, and compares every answer with an uncached compile."""

import re

import pytest

from tests.support import releases

pytestmark = pytest.mark.usefixtures("real_paths")


def test_no_edit_gets_a_stale_cubin(triton, tmp_path):
    ran = triton.run(
        f"""
        from tests.support.edited_kernels import UNPROVEN, applied, edits

        for state in (states := edits(seed=1)):
            with applied(state, {str(tmp_path)!r}) as (source, options):
                ours = build(source(), **options)
                with stock():
                    assert not differences(ours, build(source(), **options)), state
        say(len(states), 2 * len(UNPROVEN))
        """
    )
    [[states, unproven]] = ran.said
    assert sum(ran.outcomes.values()) == states > 45
    assert ran.outcomes["local_hit"] > 3
    assert ran.reasons == {"Triton kernel keyed by its IR": unproven}


def test_a_source_key_decides_the_ir(triton, tmp_path):
    """Many more edits, with no back end. Equal states must also have equal keys."""
    ran = triton.run(
        f"""
        from tests.support.edited_kernels import applied, edits

        ir_by_key, key_by_state = {{}}, {{}}
        for state in (each for seed in range(2, 6) for each in edits(seed) if not each["extra"]):
            with applied(state, {str(tmp_path)!r}) as (source, options):
                key, ir = key_and_ir(source(), options)
            assert ir_by_key.setdefault(key, ir) == ir, state
            assert key_by_state.setdefault(repr(state), key) == key, state
        say(len(ir_by_key))
        """
    )
    assert ran.said[0] > 120


ESCAPES = {
    "a module as a value": ("value = pick(settings)", "def pick(module): return module.SCALE"),
    "an import": ("value = read()", "def read():\n    import settings\n    return settings.SCALE"),
    "globals": ("value = read()", "def read(): return globals()['settings'].SCALE"),
    "a private attribute": ("value = read()", "def read(): return cdiv.__dict__['SCALE']"),
    "a variable": ("value = read()", "def read(): return int(os.environ['SCALE'])"),
    "an object": ("value = read()", "def read(): return held.SCALE"),
    "the C library": ("value = read()", "def read(): return int(math.exp(0)) * settings.SCALE"),
    "a lazy module": ("value = lazy.SCALE", "def unused(): pass"),
    "a method of a tuple": ("value = read()", "def read(): return record.scale"),
    "a function's `type`": (
        "value = read()",
        "def read(): return TYPED[0].type\n"
        "def typed(): pass\ntyped.type, TYPED = settings.SCALE, [typed]",
    ),
    "the code generator": (
        "value = read()",
        "def unused(): pass\n@tl.core.builtin\n"
        "def read(_semantic, _generator): return _generator.gscope['settings'].SCALE",
    ),
}
ESCAPING = """
import math, os, types, typing, triton, triton.language as tl
import settings
from triton import cdiv
held, lazy = types.SimpleNamespace(SCALE=settings.SCALE), types.ModuleType("lazy")
lazy.__getattr__ = lambda name: getattr(settings, name)
os.environ["SCALE"] = str(cdiv.__dict__.update(SCALE=settings.SCALE) or settings.SCALE)
class Record(typing.NamedTuple):
    field: int
    scale = property(lambda _: settings.SCALE)
record = Record(1)

@triton.constexpr_function
{function}

@triton.jit
def kernel(x):
    {statement}
    tl.store(x, value)
"""


def test_what_no_key_can_hold_goes_by_the_ir(triton, tmp_path):
    paths = [tmp_path / f"escape{at}.py" for at in range(len(ESCAPES))]
    for path, (statement, function) in zip(paths, ESCAPES.values(), strict=True):
        path.write_text(ESCAPING.format(statement=statement, function=function))
    storing_five = triton.kernel(body="tl.store(x.to(tl.pointer_type(tl.int32)), 5)")
    ran = triton.run(
        f"""
        import sys
        from unittest import mock
        from triton.compiler.code_generator import CodeGenerator

        settings = sys.modules["settings"] = types.ModuleType("settings")
        constant = CodeGenerator.visit_Constant
        for settings.SCALE in (11111, 22222):
            for path in {[*map(str, paths)]!r}:
                say(str(settings.SCALE) in build(load(path), signature={{"x": "*i32"}}).asm["ttir"])

            def scaled(visitor, node):
                return tl.constexpr(settings.SCALE) if node.value == 5 else constant(visitor, node)

            with mock.patch.object(CodeGenerator, "visit_Constant", scaled):
                compiled = build(load({storing_five!r}))
                say(str(settings.SCALE) in compiled.asm["ttir"])
        """
    )
    assert ran.said == [True] * 2 * (len(ESCAPES) + 1)
    assert ran.reasons == {"Triton kernel keyed by its IR": len(ran.said)}


COMPARING = """
import collections, sys, triton, triton.language as tl
def make():
    return {made}
A = make()
B = A if sys.modules["settings"].ARE_ONE else make()

@triton.constexpr_function
def is_one():
    return {in_python}

@triton.jit
def kernel(x):
    tl.store(x, 11111 if {in_kernel} else 22222)
"""


@pytest.mark.parametrize(
    ("made", "in_kernel", "in_python", "is_proven"),
    [
        ("tl.constexpr(int('1000'))", "A is B", "None", False),
        ("tl.constexpr(int('1000'))", "A.value is not None and A is B.value", "None", False),
        ("int('1000')", "is_one()", "A is B", False),
        ("int('1000')", "is_one()", "A is (B if B else None)", False),
        ("float('nan')", "is_one()", "A in [B]", True),
        ("[0]", "is_one()", "[(A[0], B[0]) for A[0] in (1, 0)][0] == (1, 1)", True),
        ("collections.namedtuple('Row', 'a')", "is_one()", "isinstance(A(1), B)", True),
    ],
)
def test_one_object_differs_from_two_equal_ones(
    triton, tmp_path, made, in_kernel, in_python, is_proven
):
    text = COMPARING.format(made=made, in_kernel=in_kernel, in_python=in_python)
    (path := tmp_path / "comparing.py").write_text(text)
    ran = triton.run(
        f"""
        import sys

        settings = sys.modules["settings"] = types.ModuleType("settings")
        for settings.ARE_ONE in (True, False):
            say("11111" in build(load({str(path)!r}), signature={{"x": "*i32"}}).asm["ttir"])
        """
    )
    assert ran.said == [True, False]
    assert ran.reasons == ({} if is_proven else {"Triton kernel keyed by its IR": 2})


def test_is_with_none_or_with_a_type_of_tritons_keeps_the_source_key(triton):
    body = "tl.static_assert(x is not None and x.dtype.element_ty is not tl.int8)"
    assert triton.run(f"build(load({triton.kernel(body=body)!r}))").reasons == {}


def test_static_print_prints_in_every_run(triton):
    code = f"build(load({triton.kernel(body='tl.static_print(11111)')!r}))"
    assert ["11111" in triton.run(code).output for _ in range(2)] == [True, True]


def test_a_mark_on_a_function_is_in_the_key(triton, tmp_path):
    (path := tmp_path / "marked.py").write_text(
        "import triton\n@triton.jit\ndef helper():\n    return 1\n"
        "@triton.jit\ndef kernel(x):\n    helper()\n"
    )
    ran = triton.run(
        f"""
        build(kernel := load({str(path)!r}))
        tl.core.must_use_result(kernel.__globals__["helper"])
        try:
            build(kernel)
        except triton.CompilationError as error:
            say("is not being used" in str(error))
        """
    )
    assert ran.said == [True]


def test_a_patch_that_pythons_library_wraps_is_seen(triton):
    path = triton.kernel(body="least = min(tl.load(x), 1.0); tl.store(x, least)")
    ran = triton.run(
        f"""
        import collections
        from triton.compiler.code_generator import CodeGenerator

        for name, function in (("minnumf", tl.minimum), ("maxnumf", tl.maximum)):
            builtins = collections.OrderedDict(CodeGenerator.builtin_namespace, min=function)
            with mock.patch.object(CodeGenerator, "builtin_namespace", builtins):
                say(name in build(load({path!r})).asm["ttir"])

            @contextlib.contextmanager
            def naming(generator, _):
                generator.name_loc_as_prefix = f"named_{{name}}"
                yield
                generator.name_loc_as_prefix = None

            with mock.patch.object(CodeGenerator, "_name_loc_prefix", naming):
                say(f"named_{{name}}" in build(load({path!r})).asm["source"])
        """
    )
    assert (ran.said, ran.reasons) == ([True] * 4, {"Triton kernel keyed by its IR": 4})


def test_code_with_a_constant_slice_has_a_digest(triton):
    """Python 3.14 makes such constants, and Triton's own code then has them."""
    ran = triton.run(
        """
        from cukiln_compilers.triton.frontend import code_parts, digest_of

        constants = slice(1, 2), slice(1, 3), (slice(1, 2), 0), ("slice", 1, 2, None)
        codes = [say.__code__.replace(co_consts=(each,)) for each in constants]
        say(len({digest_of(code_parts(code)) for code in codes}))
        """
    )
    assert ran.said == [4]


def test_a_value_that_changes_while_the_frontend_runs_makes_no_entry(triton, tmp_path):
    (path := tmp_path / "counting.py").write_text(
        "import triton, triton.language as tl\nTAKEN = [0]\n"
        "@triton.constexpr_function\ndef take():\n    TAKEN[0] += 1\n    return TAKEN[0]\n"
        "@triton.jit\ndef kernel(x):\n    tl.store(x, take())\n"
    )
    code = f"""
        module = runpy.run_path({str(path)!r})
        build(module["kernel"])
        say(module["kernel"].__globals__["TAKEN"])
    """
    for ran in (triton.run(code), triton.run(code)):
        assert (ran.said, ran.reasons) == ([[1]], {"Triton kernel keyed by its IR": 1})


def test_all_that_the_frontend_reads_from_outside_is_accounted_for():
    package = releases.triton() / "triton"
    files = [*package.glob("language/**/*.py"), package / "compiler/code_generator.py"]
    text = "".join(path.read_text() for path in files if path.name != "target_info.py")
    read = set(
        re.findall(r"knobs\.\w+\.\w+|\benviron\b|getenv|target_info\.|driver\.active\S*\(", text)
    )
    in_the_key = {"knobs.language.fp32_default", "knobs.compilation.allow_non_constexpr_globals"}
    only_for_errors = {"knobs.compilation.front_end_debugging", "driver.active.get_current_target("}
    assert read - in_the_key - only_for_errors == {"driver.active.utils.set_printf_fifo_size("}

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
    "a lazy module": ("value = lazy.SCALE", "def unused(): pass"),
    "a method of a tuple": ("value = read()", "def read(): return record.scale"),
}
ESCAPING = """
import os, types, typing, triton, triton.language as tl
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
    assert [triton.run(code).said for _ in range(2)] == [[[1]], [[1]]]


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

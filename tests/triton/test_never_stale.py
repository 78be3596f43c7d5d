"""Whatever a Triton kernel reaches, and whatever its stages read, is in the key."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from cukiln_compilers import variables as of_ptxas
from cukiln_compilers.triton import variables
from cukiln_compilers.triton.install import triton_at
from tests.support import releases
from tests.support.kernels import new_number

SCALED = """
import triton, triton.language as tl
import settings

@triton.jit
def kernel(x):
    tl.store(x, tl.load(x) * settings.SCALE)
"""


@pytest.mark.usefixtures("real_paths")
def test_a_constant_that_tritons_own_key_misses_is_never_stale(triton, tmp_path):
    (path := tmp_path / "scaled.py").write_text(SCALED)

    def digest(scale, **given):
        (tmp_path / "settings.py").write_text(
            f"import triton\nSCALE = triton.language.constexpr({scale})"
        )
        code = f"say(digest(build(load({str(path)!r}))))"
        return triton.run(code, PYTHONDONTWRITEBYTECODE=1, **given).said[0]

    old, new, its_cache = new_number(), new_number(), {"TRITON_CACHE_DIR": tmp_path / "triton"}
    before, right = digest(old, **its_cache), digest(new, CUKILN_FRONTENDS="cutile")
    assert before != right
    assert digest(new, **its_cache) == digest(new) == right


def test_the_back_end_of_an_editable_install_is_in_the_key(tmp_path):
    """`pip install -e` links the back end's folder into the package."""
    wheel = Path(releases.triton(), "triton")
    package = shutil.copytree(wheel, tmp_path / "triton", copy_function=os.symlink)
    (linked := package / "backends/nvidia").symlink_to(linked.rename(tmp_path / "backend"))
    unedited = triton_at(str(wheel)).identity()
    assert triton_at(str(package)).identity() == unedited
    text = (edited := tmp_path / "backend/compiler.py").read_text()
    edited.unlink()
    edited.write_text(text.replace("OPTIMIZE_O3", "OPTIMIZE_O0"))
    assert triton_at(str(package)).identity() != unedited


def test_every_variable_that_a_compile_reads_is_accounted_for(triton, tmp_path):
    library, log = tmp_path / "trace.so", tmp_path / "getenv.log"
    source = Path(__file__).parents[1] / "support/trace_getenv.c"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    ran = triton.run(
        """
        from triton._C.libtriton import get_cache_invalidating_env_vars
        from cukiln_compilers.triton.variables import LOCAL_KNOBS
        from examples.with_triton import matmul

        open(log := os.environ["GETENV_LOG"], "w").close()
        for arch in (80, 90, 100):
            build(matmul.kernel, arch, matmul.SIGNATURE, matmul.CONSTANTS[-1])
        read = set(open(log).read().split())
        os.environ.update(dict.fromkeys(read, "1"))
        knobs = [
            getattr(triton.knobs, group).knob_descriptors.get(name)
            for group, names in LOCAL_KNOBS.items()
            for name in names
        ]
        say([*read], [*get_cache_invalidating_env_vars(), *(knob.key for knob in knobs if knob)])
        """,
        LD_PRELOAD=library,
        GETENV_LOG=log,
        CUKILN_FRONTENDS="cutile",
    )
    read, noticed = map(set, ran.said[0])
    before_or_after_the_stages = {
        *("TRITON_ALLOW_NON_CONSTEXPR_GLOBALS", "TRITON_INTERPRET", "TRITON_STORE_BINARY_ONLY"),
        *("TRITON_ALWAYS_COMPILE", "TRITON_CACHE_DIR", "TRITON_CACHE_MANAGER"),
    }
    choose_files = {"TRITON_LIBDEVICE_PATH", "TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH"}
    known = {*variables.LOCAL, *of_ptxas.HARMLESS, *before_or_after_the_stages, *choose_files}
    assert "DISABLE_MMA_V3" in read
    assert read - noticed - known == set()


LOOP = """
import triton, triton.language as tl

@triton.jit
def kernel(x):
    a, b = 0, {number}
    for i in range(tl.load(x).to(tl.int32)):
        a, b = b, a + b
    tl.store(x, a)
"""


@pytest.mark.usefixtures("real_paths")
def test_a_patch_to_anything_that_the_stages_use_is_obeyed(triton):
    ran = triton.run(
        f"""
        import inspect, subprocess
        from unittest import mock
        from triton._C.libtriton import ir, llvm, passes
        from triton.backends.nvidia import compiler

        def run(manager, module, stage, stock=ir.pass_manager.run):
            module.set_attr("ttg.maxnreg", ir.builder(module.context).get_int32_attr(40))
            return stock(manager, module, stage)

        def at_level_0(words, stock=subprocess.run, **options):
            return stock([*words, "-O0"], **options)

        source = inspect.getsource(compiler.sm_arch_from_capability).replace('"a" if', '"" if')
        rewritten = compile(source, compiler.__file__, "exec").co_consts
        [code] = [each for each in rewritten if isinstance(each, types.CodeType)]
        pipes = types.SimpleNamespace(**vars(subprocess) | {{"run": at_level_0}})
        patches = [
            (llvm, "OPTIMIZE_O3", llvm.OPTIMIZE_O0),
            (ir.pass_manager, "run", run),
            (passes.common, "add_canonicalizer", passes.gluon.add_canonicalizer),
            (compiler, "sm_arch_from_capability", types.FunctionType(code, vars(compiler))),
            (compiler, "subprocess", pipes),
            (subprocess, "run", at_level_0),
            (compiler.get_ptxas(90), "version", "12.4"),
        ]
        plain = build(kernel := load({triton.kernel()!r}))
        for patch in patches:
            with mock.patch.object(*patch):
                ours = build(kernel)
                with stock():
                    say(differences(ours, build(kernel)), digest(ours) != digest(plain))
        # These come before or after the stages.
        with (
            mock.patch.object(triton, "compile", wraps=triton.compile),
            mock.patch.object(triton.runtime.Autotuner, "run"),
            mock.patch.object(ir.builder, "create_extra", create=True),
        ):
            build(kernel)
        """
    )
    assert [found for found, _ in ran.said] == [[]] * 7
    assert sum(is_another for _, is_another in ran.said) >= 5
    assert ran.outcomes == {"compiled": 1, "fallback": 7, "local_hit": 1}
    assert ran.reasons == {"Triton is patched": 7, "Triton kernel keyed by its IR": 1}


@pytest.mark.usefixtures("real_paths")
def test_a_loops_line_info_is_stocks_under_every_setting(triton, tmp_path):
    (path := tmp_path / "loop.py").write_text(LOOP.format(number=new_number()))
    ran = triton.run(
        f"""
        from unittest import mock

        def compare(**settings):
            with mock.patch.dict(os.environ, settings):
                ours = build(load({str(path)!r}))
                with stock():
                    say(differences(ours, build(load({str(path)!r}))))

        compare()
        compare(DISABLE_LLVM_OPT="disable-lsr")
        compare(DISABLE_LLVM_OPT="1", TRITON_DISABLE_LINE_INFO="1")
        compare(DISABLE_LLVM_OPT="1")
        # As if the line numbers had come through under a setting that is not known for it.
        with mock.patch("cukiln_compilers.triton.capture.has_unnamed_places", lambda _: False):
            compare(DISABLE_LLVM_OPT="1")
        """
    )
    assert ran.said == [[]] * 5
    assert ran.outcomes == {"compiled": 3, "fallback": 2}
    assert ran.reasons == {"Triton setting not shared": 2}

"""A compiler that is edited, wrapped or run in other surroundings gives stock's result."""

import hashlib
import os
import py_compile
import shutil
import subprocess
import time
from pathlib import Path

import cuda.tile as ct
import pytest

import cukiln
from cukiln_compilers.cutile.adapter.patches import find_patches
from cukiln_compilers.tileiras.install import find_toolkit
from tests.support import programs, releases
from tests.support.assemblers import REAL
from tests.support.kernels import export, filling, launch_compile, new_number, signature
from tests.support.nvrtc import storing
from tests.support.service import CUKILN, Service, wait_until

CHANGES_THE_CUBIN = "FINALIZER_USE_LEGACY_ELF_BUILDER"
# Stock can be given remapped names only by a patch, which is just what these tests look for.
pytestmark = pytest.mark.usefixtures("real_paths")

# The file, its text and the new one.
EDITS = {
    "operation": ("_ir/ops.py", 'ct.maximum, fixed_args=["max"]', 'ct.maximum, fixed_args=["min"]'),
    "flag of the assembler": ("_compile.py", '"--lineinfo"', '"--sanitize=memcheck"'),
    "launcher": (
        "_execution.py",
        "            context)",
        '            context, debug_info="none")',
    ),
}
COMPARING = """
kernel = load({path!r}).kernel
stock = launch_compile(kernel)[0]
cukiln.install()
ours = launch_compile(kernel)[0]
print(json.dumps([hashlib.sha256(each).hexdigest() for each in (stock, ours)]))
"""


def greater(write):
    return write(filling(f"ct.maximum(ct.bid(0), {new_number()})"))


def copy_of_cuda_tile(folder):
    return shutil.copytree(os.path.dirname(ct.__file__), folder / "cuda/tile")


def edit(package, name, old, new):
    text = (package / name).read_text()
    assert old in text
    (package / name).write_text(text.replace(old, new))


def library(path, source):
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=source.encode())
    return str(path)


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize("release", ["installed", "older"])
def test_every_file_and_module_of_a_wheel_is_known(release):
    """If this fails after a change to the adapter, run `python -m tests.support.wheel_digests`."""
    code = """if True:
        from tests.support.wheel_digests import *
        from tests.support.kernels import compilation, io
        from examples import EXAMPLES
        print(len(of_modules()) > 50, patches.find_patches())
        how = {"gpu_code": "sm_90", "output_format": "tileir_bytecode", "bytecode_version": "13.3"}
        for each in EXAMPLES.values():  # cuda-tile fills caches of its own
            compilation.export_kernel(each.kernel, [each.signature()], io.BytesIO(), **how)
        print(patches.find_patches())
    """
    folders = [releases.older_cuda_tile()] if release == "older" else []
    settings = {"EXPERIMENTAL_CUDA_TILE_DEBUG_BUILD": 1, "CUDA_TILE_TESTING_DISABLE_DIV": 1}
    said = programs.run_alone(code, PYTHONPATH=releases.path_with(*folders), **settings)
    assert said == b"True []\n[]\n"


@pytest.mark.parametrize("what", EDITS)
def test_a_client_with_an_edited_cuda_tile_gets_its_own_cubin(online, write, tmp_path, what):
    edit(copy_of_cuda_tile(tmp_path), *EDITS[what])
    module = greater(write)
    plain = programs.compile_in_new_process(module.__file__)
    code, path = COMPARING.format(path=module.__file__), releases.path_with(tmp_path)
    [[stock, ours]] = programs.reports(programs.start(code, PYTHONPATH=path))
    assert ours == stock != plain["cubin"]


@pytest.mark.parametrize("layout", ["a linked folder", "no source"])
def test_an_edit_is_noticed_however_cuda_tile_is_laid_out(online, write, tmp_path, layout):
    edit(package := copy_of_cuda_tile(tmp_path), "_ir/ops.py", "return bid(axis)", "return bid(1)")
    if layout == "a linked folder":
        (package / "_ir").symlink_to((package / "_ir").rename(tmp_path / "checkout"))
        (package / "_ir/itself").symlink_to(".")
    else:
        py_compile.compile(package / "_ir/ops.py", package / "_ir/ops.pyc")
        (package / "_ir/ops.py").unlink()
    code = COMPARING.format(path=(module := greater(write)).__file__)
    path, plain = releases.path_with(tmp_path), hashlib.sha256(export(module.kernel)).hexdigest()
    [[stock, ours]] = programs.reports(programs.start(code, PYTHONPATH=path))
    assert ours == stock != plain


def test_an_unedited_copy_has_the_same_key_and_a_rebuilt_extension_does_not(
    client, write, tmp_path
):
    package, module = copy_of_cuda_tile(tmp_path), greater(write)
    (package / "_ir/.#ops.py").symlink_to("an editor's lock")
    there = {"path": module.__file__, "PYTHONPATH": releases.path_with(tmp_path)}
    key = client.compile(module.kernel, signature(), "sm_90").key
    assert programs.compile_in_new_process(**there)["key"] == key
    with next(package.glob("_cext*.so")).open("ab") as extension:
        extension.write(b"\0")
    assert programs.compile_in_new_process(**there)["reason"] == "cuda.tile is patched"
    assert not find_patches()


def test_a_cuda_tile_that_is_remembered_as_unedited_hides_no_change(online, write, tmp_path):
    package = copy_of_cuda_tile(tmp_path)
    copied_at = time.monotonic()
    code = """
        kernel, opened = load({path!r}).kernel, []
        sys.addaudithook(lambda event, given: event == "open" and opened.append(str(given[0])))
        {patch}
        with cukiln.Client() as client:
            reason = client.compile(kernel, signature(), "sm_90").reason
        print(json.dumps([reason, any(name.endswith("tile/VERSION") for name in opened)]))
    """
    given = {"path": greater(write).__file__}

    def run(patch=""):
        """Gives the reason for a slow path, and whether cuda-tile's files were read."""
        program = code.format(patch=patch, **given)
        return programs.reports(programs.start(program, PYTHONPATH=releases.path_with(tmp_path)))[0]

    time.sleep(max(0, copied_at + 2.1 - time.monotonic()))  # until then a stamp proves nothing
    assert [run(), run()] == [[None, True], [None, False]]
    patched = "cuda.tile is patched"
    assert run("ct.TiledView.num_tiles = lambda self, axis: 42") == [patched, False]
    (added := package / "_ir/added.py").touch()
    assert run() == [patched, True]
    added.unlink()
    before = (package / "_ir/ops.py").stat()
    edit(package, *EDITS["operation"])
    os.utime(package / "_ir/ops.py", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (package / "_ir/ops.py").stat().st_size == before.st_size
    assert [run(), run()] == [[patched, True]] * 2


def test_a_worker_whose_cuda_tile_is_edited_only_assembles(new_client, write, tmp_path):
    package = copy_of_cuda_tile(tmp_path / "packages")
    path = releases.path_with(tmp_path / "packages")

    def route():
        kernel = greater(write).kernel
        result = new_client(service.url).compile(kernel, signature(), "sm_90")
        assert result.cubin == export(kernel)
        return result.route, result.outcome, result.reason

    only_assembles = "bytecode", "compiled", "no worker has this frontend"
    with Service(tmp_path / "data", "--workers=1", PYTHONPATH=path) as service:
        assert route() == ("source", "compiled", None)
        edit(package, *EDITS["operation"])
        wait_until(lambda: route() == only_assembles, 90)
        service.stop()
        service.start()
        wait_until(lambda: route() == only_assembles, 90)


def test_a_kernel_prints_though_the_program_has_silenced_print(online, write):
    """As training scripts do on every rank but the first."""
    path = write(filling() + "    print(ct.bid(0))\n").__file__
    code = f"""
        import builtins
        builtins.print = load({path!r} + "2.py", "def silent(*values):\\n    pass\\n").silent
        kernel = load({path!r}).kernel
        result = cukiln.Client().compile(kernel, signature(), "sm_90")
        sys.stdout.write(json.dumps([result.outcome, result.cubin == export(kernel)]))
    """
    assert programs.reports(programs.start(code)) == [["compiled", True]]


def test_a_thread_local_that_gevent_has_replaced_is_no_patch():
    code = """if True:
        import _threading_local, threading, cuda.tile
        threading.local = _threading_local.local  # as gevent puts its own there
        import cuda.tile._compile
        from cukiln_compilers.cutile.adapter.patches import find_patches
        print(find_patches())
    """
    assert programs.run_alone(code) == b"[]\n"


def test_a_patch_around_the_frontend_is_obeyed(online, cold, monkeypatch, tmp_path):
    from cuda.tile import _compile

    def without_lines(kernel, signature, *_):
        given = kernel._annotated_function, [signature], "sm_90"
        return (_compile.compile_tile(*given, debug_info="none").cubin,)

    def at_level_0(words, run=subprocess.run, **options):
        return run([word.replace("-O3", "-O0") for word in words], **options)

    plain = export(kernel := cold())
    other = script(tmp_path / "tileiras", f'{CHANGES_THE_CUBIN}=1 exec {REAL} "$@"')
    for patch in (
        (ct.kernel, "_compile", without_lines),
        (subprocess, "run", at_level_0),
        (_compile._find_compiler_bin(), "path", str(other)),
    ):
        with monkeypatch.context() as patched:
            patched.setattr(*patch)
            stock = launch_compile(kernel)[0]
            cukiln.install()
            assert launch_compile(kernel)[0] == stock != plain
            cukiln.uninstall()


@pytest.mark.parametrize(
    "value",
    [
        "X**0.3",
        "ct.static_eval(X**0.3 * 2**3)",
        "ct.float32(X) ** 0.3",
        "ct.exp2(X / 4096)",
        "ct.tanh(1 / X)",
    ],
)
def test_a_worker_that_rounds_differently_is_not_believed(online, client, write, tmp_path, value):
    source = """
        #define _GNU_SOURCE
        #include <dlfcn.h>
        #define REAL(name) ((double (*)(double, double))dlsym(RTLD_NEXT, name))
        double pow(double x, double y) { return REAL("pow")(x, y) * (y == (int)y ? 1 : 1.001); }
        double tanh(double x) { return REAL("tanh")(x, 0) * 1.001; }
    """
    module = write(filling(value, f"X = {new_number()}.5"))
    ours = client.compile(module.kernel, signature(), "sm_90")
    assert (ours.route, ours.cubin) == ("source", export(module.kernel))
    code = f"""
        del os.environ["LD_PRELOAD"]  # so that it stands for this machine's own C library
        kernel = load({module.__file__!r}).kernel
        result = cukiln.Client().compile(kernel, signature(), "sm_90")
        print(json.dumps([result.reason, result.cubin == export(kernel), result.key]))
    """
    process = programs.start(code, LD_PRELOAD=library(tmp_path / "libother.so", source))
    [[reason, is_stocks, key]] = programs.reports(process)
    assert (reason, is_stocks, key == ours.key) == ("worker rounds differently", True, False)


def test_only_a_preloaded_library_that_a_compiler_could_feel_stops_the_cache(
    client, cold, tmp_path, monkeypatch
):
    allocator = "void *__libc_malloc(long); void *malloc(long n) { return __libc_malloc(n); }"
    harmless = [library(tmp_path / "liballoc.so", allocator), "libstdc++.so.6"]
    monkeypatch.setenv("LD_PRELOAD", ":".join(harmless))
    plain = client.compile(kernel := cold(), signature(), "sm_90")
    assert (plain.outcome, plain.reason) == ("compiled", None)
    settings = f"""
        #define _GNU_SOURCE
        #include <dlfcn.h>
        #include <string.h>
        char *getenv(const char *name) {{
            if (!strcmp(name, "{CHANGES_THE_CUBIN}")) return "1";
            return ((char *(*)(const char *))dlsym(RTLD_NEXT, "getenv"))(name);
        }}
    """
    monkeypatch.setenv("LD_PRELOAD", library(tmp_path / "libsettings.so", settings))
    results = client.compile(kernel, signature(), "sm_90"), client.compile_nvrtc(storing())
    assert {(each.outcome, each.reason) for each in results} == {("fallback", "library preloaded")}
    assert results[0].cubin == export(kernel) != plain.cubin


def test_a_variable_that_only_another_release_reads_stops_the_cache(
    new_client, cold, tmp_path, monkeypatch
):
    """That release is the installed one, with one variable's name changed in its ptxas."""
    real, renamed = Path(REAL).parents[1], CHANGES_THE_CUBIN.replace("LEGACY", "FUTURE")
    for folder in ("lib", "nvvm"):
        (tmp_path / folder).symlink_to(real / folder)
    content = (real / "bin/ptxas").read_bytes()
    ptxas = script(tmp_path / "bin/ptxas", "")
    ptxas.write_bytes(content.replace(CHANGES_THE_CUBIN.encode(), renamed.encode()))
    client, kernel = new_client("off", CUDA_ROOT=tmp_path, LLVM_SYSPATH="/opt/llvm"), cold()
    plain = client.compile(kernel, signature(), "sm_90")
    assert client.compile(kernel, signature(), "sm_90").outcome == "local_hit"
    monkeypatch.setenv(renamed, "1")
    result = client.compile(kernel, signature(), "sm_90")
    assert (result.reason, result.cubin) == ("compiler variable set", export(kernel))
    assert result.cubin != plain.cubin


PICKING = {
    "a variable": 'exec "$TOOLCHAINS/$CHOICE/tileiras" "$@"',
    "a file": 'exec "{root}/$(cat {root}/choice)/tileiras" "$@"',
    "a file, unquoted": 'exec {root}/$(cat {root}/choice)/tileiras "$@"',
    "a default": '[ -z "$CHOSEN" ] && CHOSEN={root}/old/tileiras\nexec "$CHOSEN" "$@"',
    "a branch": '[ $CHOICE = old ] && exec {root}/old/tileiras "$@"\n{root}/new/tileiras "$@"',
    "its own place": 'exec "$(dirname "$0")/current/tileiras" "$@"',
    "the search path": 'PATH={root}/$CHOICE:$PATH exec env tileiras "$@"',
    "other settings": '. {root}/choice.sh\nexec {real} "$@"',
    "exported settings": '[ $CHOICE = new ] && export {variable}=1\nexec {real} "$@"',
    "flags": 'exec {real} "$@" $FLAGS',
    "flags after a log": 'exec {real} "$@" 2> $LOG $FLAGS',
    "dropped settings": 'export {variable}=1\n[ $CHOICE = old ] && unset {variable}\n{real} "$@"',
    "a toolkit": 'export CUDA_HOME={root}\n[ $CHOICE = old ] && CUDA_HOME=/opt\n{real} "$@"',
}
FIXED = {
    "plain": 'exec {real} "$@"',
    "commented": '# it\'s ours\nset -eu\nroot=\'{root}\'\nexec nice -n 5 "$root/old/tileiras" "$@"',
    "with libraries": 'export LD_LIBRARY_PATH=/opt/lib:$LD_LIBRARY_PATH\n{real} "$@"',
    "logging": 'if [ -n "$LOG" ]; then echo "$@" >> "$LOG"; fi\nexec {real} "$@"',
    "redirected": 'exec {real} ${{1+"$@"}} > "$HOME/out" 2>>$HOME/log',
    "one at a time": 'exec flock -w 60 {root}/lock ionice -c3 stdbuf -oL {real} "$@"',
    "settings, then a branch": 'unset LANG\nexport TMPDIR=/tmp\n{real} "$@" || exit 1',
}


@pytest.fixture
def toolchains(tmp_path, monkeypatch):
    """Gives a function that makes the script, and one that picks `old` or `new` in every way."""
    script(tmp_path / "old/tileiras", f'exec {REAL} "$@"')
    script(tmp_path / "new/tileiras", f'{CHANGES_THE_CUBIN}=1 exec {REAL} "$@"')

    def use(body):
        text = body.format(root=tmp_path, real=REAL, variable=CHANGES_THE_CUBIN)
        monkeypatch.setenv("CUTILE_TILEIRAS_PATH", str(script(tmp_path / "tileiras", text)))

    def pick(choice):
        monkeypatch.setenv("TOOLCHAINS", str(tmp_path))
        monkeypatch.setenv("CHOICE", choice)
        (tmp_path / "current").unlink(missing_ok=True)
        (tmp_path / "current").symlink_to(choice)

    return use, pick


@pytest.mark.quick
@pytest.mark.parametrize("how", [*PICKING, *FIXED])
def test_a_script_is_known_only_if_it_always_runs_the_same(toolchains, how):
    toolchains[0]((PICKING | FIXED)[how])
    assert bool(find_toolkit().picker) == (how in PICKING)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (PICKING["a variable"], "tileiras picks its toolchain"),
        ('exec {root}/current/tileiras "$@"', "no server"),
    ],
    ids=["variable", "link"],
)
def test_a_script_that_picks_another_toolchain_gives_that_ones_cubin(
    toolchains, new_client, cold, monkeypatch, body, reason
):
    (use, pick), kernel = toolchains, cold()
    stock = {"old": export(kernel)}
    with monkeypatch.context() as changed:
        changed.setenv(CHANGES_THE_CUBIN, "1")
        stock["new"] = export(kernel)
    use(body)
    client = new_client("off")
    for choice in stock:
        pick(choice)
        result = client.compile(kernel, signature(), "sm_90")
        assert (result.reason, result.cubin) == (reason, stock[choice])


def test_a_worker_refuses_a_script_that_picks_its_toolchain(toolchains, tmp_path):
    toolchains[0](PICKING["its own place"])
    toolchains[1]("old")
    command = [*CUKILN, "serve", "--port=0", f"--data-dir={tmp_path}/data"]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (ran.returncode, "picks its toolchain only when it runs" in ran.stderr) == (1, True)

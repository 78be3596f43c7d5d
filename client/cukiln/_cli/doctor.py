"""Check that this machine can be served, and say how to fix what is wrong."""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from typing import NamedTuple

from cukiln._bundles.format import DamagedBundle, decode_bundle
from cukiln._cli.arguments import add_server_url, api_at
from cukiln_compilers.options import check_switches, options_from_environment
from cukiln._settings import read_settings
from cukiln_compilers.packages import packages_of
from cukiln_compilers.tileiras.install import PACKAGES, PATH_VARIABLE, find_toolkit
from cukiln_compilers.toolkit import Toolkit
from cukiln_core.errors import CacheError
from cukiln_core.protocol import WORKER_MISMATCH
from cukiln_core.errors import Reason
from cukiln_core.replies import Failure
from cukiln_core.toolchains import ANY, Toolchain
from cukiln_core.values import Json


class Finding(NamedTuple):
    topic: str
    seen: str
    fix: str = ""  # empty when all is well


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_server_url(parser)


def execute(arguments: argparse.Namespace) -> int:
    problems = 0
    for topic, seen, fix in _examine(arguments):
        print(f"{'FIX' if fix else 'ok ':<4} {topic:<12} {seen}", flush=True)
        if fix:
            print(f"{'':<17} {fix}")
            problems += 1
    return 1 if problems else 0


def _examine(arguments: argparse.Namespace) -> Iterator[Finding]:
    settings = read_settings(arguments.url)
    options_from_environment()
    check_switches()
    yield _frontend()
    yield _assembler(toolkit := find_toolkit())
    yield _local_cache(settings.cache_dir, settings.cache_dir_problem)
    yield from map(_bundle, settings.bundles)
    if not settings.url:
        yield Finding("server", "off")
        return
    api = api_at(arguments.url)
    try:
        api.call("/healthz")
        yield Finding("server", str(settings.url))
        said = api.call("/v1/toolchains")
    except CacheError as fault:
        if fault.reason is Reason.OTHER_PROTOCOL:
            yield Finding("server", fault.detail, "until then, programs compile locally")
        elif fault.reason is Reason.OTHER_USERS_SERVER:
            fix = "run your own with `cukiln serve --port 0` and set CUKILN_URL, or ask for a token"
            yield Finding("server", fault.detail, fix)
        elif fault.reason is Reason.REFUSED:
            yield Finding("token", fault.detail, "ask the server's operator for a token")
        else:
            yield Finding("server", fault.detail, _how_to_reach(fault))
        return
    yield Finding("token", "the server lets this client in")
    offered = [Toolchain.from_json(each) for each in said["offered"]]
    own = None if settings.stages_from_server else toolkit
    yield _fit(offered, said["installs"], own)
    if settings.hooks("triton") and find_spec("triton"):
        yield _triton(offered, said["installs"], is_needed=bool(settings.frontends))
    try:
        stats = api.call("/v1/stats")
        yield from map(_confinement, stats["workers"])
        for name in stats["mismatched_workers"]:
            yield Finding("worker", f"{name} {WORKER_MISMATCH}", "then restart it")
    except CacheError as fault:
        yield Finding("statistics", fault.detail, "check the server's database")


def _frontend() -> Finding:
    from cukiln._hooks.assembler_calls import LACKS
    from cukiln_compilers.cutile.adapter import other_releases, versions

    release, best = versions.frontend_version(), versions.NEWEST
    if not versions.why_unsupported():
        return Finding("cuda-tile", release)
    if other_releases.can_be_hooked():
        return Finding("cuda-tile", f"{release} is cached at the assembler; {LACKS} need {best}")
    fix = f"upgrade cuKiln, or pip install cuda-tile=={best}"
    return Finding(
        "cuda-tile", f"{release} starts tileiras in a way that cuKiln does not know", fix
    )


def _bundle(path: str) -> Finding:
    try:
        with open(path, "rb") as file:
            return Finding("bundle", f"{path} holds {len(decode_bundle(file).items)} kernels")
    except (DamagedBundle, OSError) as error:
        cause = getattr(error, "strerror", None) or error
        return Finding("bundle", f"{path}: {cause}", "export it again, or correct CUKILN_BUNDLES")


def _how_to_reach(fault: CacheError) -> str:
    import ssl

    if isinstance(fault.__cause__, ssl.SSLCertVerificationError):
        return "set SSL_CERT_FILE to its certificate authority, and use a name that it certifies"
    if isinstance(fault.__cause__, ConnectionRefusedError):
        return "run `cukiln serve`, or correct CUKILN_URL"
    return "correct CUKILN_URL: its host, its port, and whether it is http:// or https://"


def _assembler(toolkit: Toolkit | None) -> Finding:
    from cukiln_compilers.tileiras.assemble import ask

    if not toolkit:
        return Finding("tileiras", "none here, so a program cannot fall back in an outage")
    try:
        if ask(toolkit, "--version"):
            return Finding("tileiras", toolkit.program)
        seen = f"{toolkit.program} prints no version"
    except Failure as failure:
        seen = failure.log
    except OSError as error:
        seen = f"{toolkit.program} could not be started: {error.strerror}"
    return Finding("tileiras", seen, f"install it again, or correct {PATH_VARIABLE}")


def _local_cache(folder: str | None, problem: str) -> Finding:
    fix = "set CUKILN_CACHE_DIR to a folder that you can write"
    if problem:
        return Finding("local cache", problem, fix)
    try:
        if folder:
            os.makedirs(folder, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
                file.write(b"room")
    except OSError as error:
        return Finding("local cache", f"{folder}: {error.strerror}", fix)
    return Finding("local cache", folder or "off")


def _fit(offered: list[Toolchain], installs: bool, toolkit: Toolkit | None) -> Finding:
    from cukiln_compilers.cutile.adapter import versions

    if not offered:
        return Finding("workers", "none has joined", "run `cukiln worker`")
    ours, frontend = toolkit.identity() if toolkit else ANY, versions.frontend_version()
    if toolkit and not any(ours == each.assembler for each in offered):
        packages = packages_of(toolkit, PACKAGES)
        if packages and installs:
            return Finding(
                "workers", "one will install this machine's tileiras at the first compile"
            )
        what = " ".join(f"{name}=={version}" for name, version in sorted((packages or {}).items()))
        what = what or f"FOLDER (a copy of {os.path.dirname(os.path.dirname(toolkit.files[0]))})"
        theirs = ", ".join(sorted({each.assembler_release for each in offered if each.assembler}))
        fix = f"on a worker's machine: cukiln toolchain add {what}"
        fix += f"; or here, to use theirs ({theirs}): export CUKILN_ASSEMBLER=server"
        return Finding("workers", "none has this machine's tileiras", fix)
    if versions.why_unsupported():
        return Finding("workers", "one fits this machine's tileiras")
    if not any(each.frontend == frontend and ours in (ANY, each.assembler) for each in offered):
        seen = f"none runs cuda-tile {frontend}, so the frontend runs here at every start"
        return Finding("workers", seen, f"start a worker that has cuda-tile {frontend}")
    return Finding("workers", "one fits this machine's cuda-tile and tileiras")


def _triton(offered: list[Toolchain], installs: bool, is_needed: bool) -> Finding:
    from cukiln_compilers.triton.compiler import TRITON
    from cukiln_compilers.triton.install import SUPPORTED, version_of

    if not (toolkit := TRITON.find()):
        seen, fix = "it is not a release that cuKiln knows", f"use one of {', '.join(SUPPORTED)}"
    elif toolkit.identity() in (each.compilers.get(TRITON.stage) for each in offered):
        return Finding("Triton", f"a worker has this machine's {version_of(toolkit.program)}")
    elif (packages := packages_of(toolkit, TRITON.packages)) and installs:
        return Finding("Triton", "a worker will install this machine's at the first compile")
    else:
        what = f"triton=={packages['triton']}" if packages else "FOLDER (a copy of this venv)"
        python = ".".join(map(str, sys.version_info[:2]))
        seen = "no worker has this machine's"
        fix = f"on a worker with Python {python}: cukiln toolchain add {what}"
    if is_needed:
        return Finding("Triton", seen, fix)
    return Finding("Triton", f"{seen}, so it compiles here. To share: {fix}")


def _confinement(worker: Json) -> Finding:
    if missing := worker["missing_confinement"]:
        fix = "give it Linux 5.13 or later with Landlock on, and libseccomp"
        return Finding("confinement", f"{worker['name']} has no {' or '.join(missing)}", fix)
    return Finding("confinement", f"{worker['name']} is confined")

"""Check that this machine can be served, and say how to fix what is wrong."""

import argparse
import os
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

from cukiln._cli.arguments import add_server_url, api_at
from cukiln._jit_variables import check_switches, options_from_environment
from cukiln._settings import read_settings
from cukiln_compilers.tileiras.install import PATH_VARIABLE, find_toolkit
from cukiln_compilers.toolkit import Toolkit
from cukiln_core.errors import CacheError
from cukiln_core.reasons import Reason
from cukiln_core.replies import Failure
from cukiln_core.toolchains import ANY, Toolchain, version_numbers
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
    from cukiln_compilers.cutile.adapter import versions

    settings = read_settings(arguments.url)
    options_from_environment()
    check_switches()
    frontend, problem = versions.frontend_version(), versions.why_unsupported()
    fix = (
        f"pip install cuda-tile=={max(versions.SUPPORTED, key=version_numbers)}" if problem else ""
    )
    yield Finding("cuda-tile", problem or frontend, fix)
    yield _assembler(toolkit := find_toolkit())
    yield _local_cache(settings.cache_dir, settings.cache_dir_problem)
    api = api_at(arguments.url)
    try:
        api.call("/healthz")
        yield Finding("server", str(settings.url))
        offered = api.call("/v1/toolchains")["offered"]
    except CacheError as fault:
        if fault.reason is Reason.OTHER_PROTOCOL:
            yield Finding("server", fault.detail, "until then, programs compile locally")
        elif fault.reason is Reason.REFUSED:
            yield Finding("token", fault.detail, "ask the server's operator for a token")
        else:
            yield Finding("server", fault.detail, _how_to_reach(fault))
        return
    yield Finding("token", "the server lets this client in")
    yield _fit([Toolchain.from_json(each) for each in offered], frontend, toolkit)
    try:
        yield from map(_confinement, api.call("/v1/stats")["workers"])
    except CacheError as fault:
        yield Finding("statistics", fault.detail, "check the server's database")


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


def _fit(offered: list[Toolchain], frontend: str, toolkit: Toolkit | None) -> Finding:
    if not offered:
        return Finding("workers", "none has joined", "run `cukiln worker`")
    ours = toolkit.identity() if toolkit else ANY
    if not any(ours in (ANY, each.assembler) for each in offered):
        theirs = ", ".join(sorted({each.assembler_release for each in offered}))
        fix = f"install the workers' build ({theirs}) here, or start a worker that has this one"
        return Finding("workers", "none has this machine's tileiras", fix)
    if not any(each.frontend == frontend and ours in (ANY, each.assembler) for each in offered):
        seen = f"none runs cuda-tile {frontend}, so the frontend runs here at every start"
        return Finding("workers", seen, f"start a worker that has cuda-tile {frontend}")
    return Finding("workers", "one fits this machine's cuda-tile and tileiras")


def _confinement(worker: Json) -> Finding:
    if missing := worker["missing_confinement"]:
        fix = "give it Linux 5.13 or later with Landlock on, and libseccomp"
        return Finding("confinement", f"{worker['name']} has no {' or '.join(missing)}", fix)
    return Finding("confinement", f"{worker['name']} is confined")

"""Check that this machine can be served, and say how to fix what is wrong."""

import argparse
import os
import tempfile
from collections.abc import Iterator

from cukiln._bundles.format import DamagedBundle, decode_bundle
from cukiln._cli.arguments import add_server_url, api_at
from cukiln._settings import read_settings
from cukiln_compilers import FRAMEWORKS
from cukiln_compilers.all_compilers import BY_FOLDER
from cukiln_compilers.diagnosis import Diagnosis, Farm
from cukiln_compilers.options import validate_variables
from cukiln_core.errors import CacheError, Reason
from cukiln_core.protocol import WORKER_MISMATCH
from cukiln_core.toolchains import Toolchain
from cukiln_core.values import Json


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


def _examine(arguments: argparse.Namespace) -> Iterator[Diagnosis]:
    settings = read_settings(arguments.url)
    validate_variables()
    for compiler in BY_FOLDER.values():
        yield from compiler.diagnose_machine()
    yield _local_cache(settings.cache_dir, settings.cache_dir_problem)
    yield from map(_bundle, settings.bundles)
    if not settings.url:
        yield Diagnosis("server", "off")
        return
    api = api_at(arguments.url)
    try:
        api.call("/healthz")
        yield Diagnosis("server", str(settings.url))
        said = api.call("/v1/toolchains")
    except CacheError as fault:
        if fault.reason is Reason.OTHER_PROTOCOL:
            yield Diagnosis("server", fault.detail, "until then, programs compile locally")
        elif fault.reason is Reason.OTHER_USERS_SERVER:
            fix = "run your own with `cukiln serve --port 0` and set CUKILN_URL, or ask for a token"
            yield Diagnosis("server", fault.detail, fix)
        elif fault.reason is Reason.REFUSED:
            yield Diagnosis("token", fault.detail, "ask the server's operator for a token")
        else:
            yield Diagnosis("server", fault.detail, _how_to_reach(fault))
        return
    yield Diagnosis("token", "the server lets this client in")
    yield Diagnosis("uploads", _describe_uploads(said["may_upload"], settings.uploads))
    uploads = said["may_upload"] and settings.uploads
    offered = [Toolchain.from_json(each) for each in said["offered"]]
    for folder, hooks, *_ in FRAMEWORKS:
        is_named = folder in settings.frontends
        farm = Farm(offered, said["installers"], settings.stages_from_server, is_named, uploads)
        if not hooks or settings.hooks(folder):
            yield from BY_FOLDER[folder].diagnose_workers(farm)
    try:
        stats = api.call("/v1/stats")
        yield from map(_confinement, stats["workers"])
        for name in stats["mismatched_workers"]:
            yield Diagnosis("worker", f"{name} {WORKER_MISMATCH}", "then restart it")
    except CacheError as fault:
        yield Diagnosis("statistics", fault.detail, "check the server's database")


def _describe_uploads(is_allowed: bool, is_on: bool) -> str:
    if not is_allowed:
        return "this client may not upload; that takes a token from `cukiln token create --upload`"
    return "this client may upload" + ("" if is_on else ", but CUKILN_UPLOAD has turned that off")


def _bundle(path: str) -> Diagnosis:
    try:
        with open(path, "rb") as file:
            return Diagnosis("bundle", f"{path} holds {len(decode_bundle(file).items)} kernels")
    except (DamagedBundle, OSError) as error:
        cause = getattr(error, "strerror", None) or error
        return Diagnosis("bundle", f"{path}: {cause}", "export it again, or correct CUKILN_BUNDLES")


def _how_to_reach(fault: CacheError) -> str:
    import ssl

    if isinstance(fault.__cause__, ssl.SSLCertVerificationError):
        return "set SSL_CERT_FILE to its certificate authority, and use a name that it certifies"
    if isinstance(fault.__cause__, ConnectionRefusedError):
        return "run `cukiln serve`, or correct CUKILN_URL"
    return "correct CUKILN_URL: its host, its port, and whether it is http:// or https://"


def _local_cache(folder: str | None, problem: str) -> Diagnosis:
    fix = "set CUKILN_CACHE_DIR to a folder that you can write"
    if problem:
        return Diagnosis("local cache", problem, fix)
    try:
        if folder:
            os.makedirs(folder, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
                file.write(b"room")
    except OSError as error:
        return Diagnosis("local cache", f"{folder}: {error.strerror}", fix)
    return Diagnosis("local cache", folder or "off")


def _confinement(worker: Json) -> Diagnosis:
    if missing := worker["missing_confinement"]:
        fix = "give it Linux 5.13 or later with Landlock on, and libseccomp"
        return Diagnosis("confinement", f"{worker['name']} has no {' or '.join(missing)}", fix)
    return Diagnosis("confinement", f"{worker['name']} is confined")

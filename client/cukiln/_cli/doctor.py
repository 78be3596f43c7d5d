"""Check that this machine can be served, and say how to fix what is wrong."""

import argparse
import functools
import os
import tempfile
from collections.abc import Iterator

from cukiln._bundles.format import Bundle, DamagedBundle, decode_bundle
from cukiln._cli.arguments import add_server_url, api_at
from cukiln._cli.tables import printable
from cukiln._settings import Settings, read_settings
from cukiln_compilers import FRAMEWORKS
from cukiln_compilers.all_compilers import BY_FOLDER
from cukiln_compilers.diagnosis import Diagnosis, Farm
from cukiln_compilers.options import validate_variables
from cukiln_core.entries import CachedResult
from cukiln_core.errors import CacheError, DamagedEntry, Reason
from cukiln_core.protocol import WORKER_MISMATCH
from cukiln_core.toolchains import Toolchain
from cukiln_core.values import Json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_server_url(parser)


def execute(arguments: argparse.Namespace) -> int:
    problems = 0
    for topic, seen, fix, is_a_note in _examine(arguments):
        verdict = "ok" if not fix else "note" if is_a_note else "FIX"
        print(f"{verdict:<4} {topic:<13} {printable(seen)}", flush=True)
        if fix:
            print(f"{'':<18} {fix}")
        problems += verdict == "FIX"
    return 1 if problems else 0


def _examine(arguments: argparse.Namespace) -> Iterator[Diagnosis]:
    settings = read_settings(arguments.url)
    validate_variables()
    for compiler in BY_FOLDER.values():
        yield from compiler.diagnose_machine()
    yield _local_cache(settings.cache_dir, settings.cache_dir_problem)
    for path in settings.bundles:
        yield from _bundle(path, settings)
    if not settings.url:
        yield Diagnosis("server", "off")
        return
    api = api_at(arguments.url, settings.job_label)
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
        elif fault.reason is Reason.REFUSED and "CUKILN_JOB" in fault.detail:
            yield Diagnosis("job label", fault.detail, "set CUKILN_JOB to such a label")
        elif fault.reason is Reason.REFUSED:
            yield Diagnosis("token", fault.detail, "ask the server's operator for a token")
        else:
            yield Diagnosis("server", fault.detail, _how_to_reach(fault))
        return
    yield from _token(said["role"], said["is_untrusted"], settings.job_label)
    yield Diagnosis("uploads", _describe_uploads(said["may_upload"], settings.uploads))
    uploads = said["may_upload"] and settings.uploads
    offered = [Toolchain.from_json(each) for each in said["offered"]]
    for folder, hooks, *_ in FRAMEWORKS:
        is_named = folder in settings.frontends
        farm = Farm(
            offered,
            functools.partial(api.install, dry_run=True),
            settings.stages_from_server,
            is_named,
            uploads,
        )
        if not hooks or settings.hooks(folder):
            yield from BY_FOLDER[folder].diagnose_workers(farm)
    try:
        stats = api.call("/v1/stats")
        yield from map(_confinement, stats["workers"])
        for name in stats["mismatched_workers"]:
            yield Diagnosis("worker", f"{name} {WORKER_MISMATCH}", "then restart it")
    except CacheError as fault:
        yield Diagnosis("statistics", fault.detail, "check the server's database")


def _token(role: str, is_untrusted: bool, job_label: str) -> Iterator[Diagnosis]:
    if role != "read":
        yield Diagnosis("token", "the server lets this client in")
        return
    seen = "it may only read, so this client compiles each miss itself, and shares none"
    yield Diagnosis("token", seen, "to share them, use one with the role compile", is_a_note=True)
    if job_label and not is_untrusted:
        seen = f"this token adds no uses to {job_label!r}, so export and prewarm will miss them"
        fix = "use one from `cukiln token create NAME --role read --job-prefix PREFIX`"
        yield Diagnosis("job label", seen, fix)


def _describe_uploads(is_allowed: bool, is_on: bool) -> str:
    if not is_allowed:
        return "this client may not upload; that takes a token from `cukiln token create --upload`"
    return "this client may upload" + ("" if is_on else ", but CUKILN_UPLOAD has turned that off")


def _bundle(path: str, settings: Settings) -> Iterator[Diagnosis]:
    try:
        with open(path, "rb") as file:
            by_folder = _toolchains_in_use(bundle := decode_bundle(file))
    except (DamagedBundle, DamagedEntry, OSError) as error:
        cause = getattr(error, "strerror", None) or error
        yield Diagnosis("bundle", f"{path}: {cause}", "export it again, or correct CUKILN_BUNDLES")
        return
    objections = [
        objection
        for folder, toolchains in by_folder.items()
        if BY_FOLDER[folder].stage not in settings.stages_from_server
        if (objection := BY_FOLDER[folder].objection_to_bundle(toolchains))
    ]
    for objection in objections:
        fix = "export it again with this machine's compilers, or install those that made it"
        yield Diagnosis("bundle", f"{path} has kernels for {objection}", fix)
    if not objections:
        yield Diagnosis("bundle", f"{path} holds {len(bundle.items)} kernels")


def _toolchains_in_use(bundle: Bundle) -> dict[str, list[Toolchain]]:
    """Gives the toolchains that a bundle's entries were made with, by framework.

    A toolchain also names the compilers of a worker that made none of these.
    """
    identities, of_two_stages = set(), set()
    for item in bundle.items:
        cached = CachedResult.from_bytes(bundle.encoded_result(item), item.key)
        identities.add(identity := cached.final.assembly.compiler)
        of_two_stages.update([identity] if cached.intermediate else [])
    found = {}
    for folder, compiler in BY_FOLDER.items():
        last, used = (
            compiler.next_stage or compiler,
            of_two_stages if compiler.next_stage else identities,
        )
        if fitting := [
            each for each in bundle.toolchains if each.compilers.get(last.stage) in used
        ]:
            found[folder] = fitting
    return found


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

"""Asks the server for a toolchain, and has a worker install this machine's if none has it."""

from collections.abc import Sequence

from cukiln._compile.selection import OwnCompiler, Selector
from cukiln._retries import retry
from cukiln._transport.api import Api
from cukiln_core.errors import CacheError
from cukiln_core.reasons import Reason
from cukiln_core.toolchains import Toolchain, choose_toolchain

_INSTALL_SECONDS = 300

_packages: dict[str, dict[str, str] | None] = {}  # by fingerprint, since finding them is slow


class _Installing(CacheError):
    pass


def choose_on_server(
    api: Api, selector: Selector, own: OwnCompiler | None, needs_worker: bool, waits: bool
) -> tuple[Toolchain, str]:
    """Also gives the purge epoch. Only a caller that may not compile locally `waits`."""
    compiler, required = selector.compiler, selector.required(own)

    def ask() -> tuple[Toolchain, str]:
        offer = api.toolchains({"frontend": selector.frontend, **required})
        # A server that does not know of this compiler chooses without regard to it.
        chosen, live = choose_toolchain(filter(None, [offer.chosen]), None, required), offer.live
        whose = "this machine's " if own else ""
        missing = f"none has {whose}{compiler.program}" if live else "none has joined the server"
        is_wanted = (needs_worker or not chosen) and not choose_toolchain(live, None, required)
        if (
            own
            and offer.installs
            and is_wanted
            and (packages := _packages_of(own, compiler.packages))
        ):
            state, detail = api.install(compiler.stage, own.identity, packages)
            if state == "installing" and (waits or not chosen):
                raise _Installing(Reason.NO_WORKER, f"{missing} yet; one is installing it")
            if state == "failed":
                missing += f", and installing it failed: {detail}"
        if not chosen:
            raise CacheError(Reason.NO_WORKER, missing)
        return chosen, offer.purge_epoch

    return retry(
        ask, lambda e: waits and isinstance(e, _Installing), seconds=_INSTALL_SECONDS, pause=1
    )


def _packages_of(own: OwnCompiler, allowed: Sequence[str]) -> dict[str, str] | None:
    from cukiln_compilers.packages import packages_of

    if own.fingerprint not in _packages:
        _packages[own.fingerprint] = packages_of(own.toolkit, allowed)
    return _packages[own.fingerprint]

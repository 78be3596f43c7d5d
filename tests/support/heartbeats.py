"""Heartbeats of workers that do not exist."""

from cukiln_core.jobs import Heartbeat


def heartbeat_of(name, slots, *toolchains, gpus=()):
    """A worker that is confined and ready, and that installs nothing."""
    return Heartbeat(name, slots, [*toolchains], [], gpus, {}, True, False, [])

"""Heartbeats of workers that do not exist."""

from cukiln_core.jobs import Heartbeat
from cukiln_core.wheel_tags import own_tag


def heartbeat_of(name, slots, *toolchains, gpus=()):
    """A worker that is confined and ready, and that installs nothing."""
    return Heartbeat(name, slots, [*toolchains], [], gpus, {}, True, False, [], own_tag())

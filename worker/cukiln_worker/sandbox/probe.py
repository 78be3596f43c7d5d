"""The confined child's half of the self-test."""

import contextlib
import os
import signal
import socket
from collections.abc import Callable

from cukiln_core.values import Json


def try_to_escape(targets: Json) -> list[str]:
    """Names each attempt that succeeded."""

    def connect() -> None:
        with socket.socket() as connection:
            connection.connect(("127.0.0.1", targets["port"]))

    attempts: dict[str, Callable[[], None]] = {
        "read a file": lambda: os.close(os.open(targets["file"], os.O_RDONLY)),
        "connect to a listener": connect,
        "signal a process": lambda: os.kill(targets["pid"], signal.SIGTERM),
    }
    succeeded = []
    for deed, attempt in attempts.items():
        with contextlib.suppress(OSError):
            attempt()
            succeeded.append(deed)
    return succeeded

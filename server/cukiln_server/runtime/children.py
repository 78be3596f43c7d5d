"""A child process that is started again when it dies, and that never outlives this one."""

import ctypes
import logging
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence

logger = logging.getLogger("cukiln.server")

_PR_SET_PDEATHSIG = 1
_RESTART_SECONDS = 1.0
# The variables of libpq and of the object stores, which no child needs.
_CREDENTIALS = ("PG", "AWS_", "AZURE_", "GOOGLE_", "SERVICE_ACCOUNT", "IDENTITY_HEADER")
_prctl = ctypes.CDLL(None).prctl


class Child:
    """A supervised process.

    Use it from the main thread: the kernel ties the parent's death to the starting thread.
    """

    def __init__(
        self,
        name: str,
        command: Sequence[str],
        stop_seconds: float,
        variables: Mapping[str, str] | None = None,
        keeps_open: Sequence[int] = (),
    ) -> None:
        self.name = name
        self._command = command
        self._stop_seconds = stop_seconds
        inherited = {k: text for k, text in os.environ.items() if not k.startswith(_CREDENTIALS)}
        self._environment = inherited | dict(variables or {})
        self._keeps_open = keeps_open
        self._start()

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    def restart_if_dead(self) -> None:
        if self.exit_code is not None and time.monotonic() - self._started_at > _RESTART_SECONDS:
            logger.warning("%s ended with status %s; starting it again", self.name, self.exit_code)
            self._start()

    def stop(self) -> None:
        self._process.terminate()
        self._process.send_signal(signal.SIGCONT)  # a stopped process would not act on it
        try:
            self._process.wait(self._stop_seconds)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def _start(self) -> None:
        parent = os.getpid()

        def end_with_parent() -> None:
            _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
            if os.getppid() != parent:
                os._exit(1)

        self._started_at = time.monotonic()
        self._process = subprocess.Popen(
            self._command,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            pass_fds=self._keeps_open,
            preexec_fn=end_with_parent,
            start_new_session=True,  # Ctrl-C comes to us alone, and we stop the parts in order
        )

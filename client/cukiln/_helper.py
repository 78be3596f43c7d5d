"""The process that serves calls of nvcc, gcc and clang. A launcher starts it, when none is there.

Its standard input is the socket on which it listens.
"""

import contextlib
import os
import socket

from cukiln._boundary import Boundary
from cukiln._settings import read_settings
from cukiln_compilers.cc.helper import Helper
from cukiln_compilers.cc.owner import find_owner


def main() -> None:
    listener = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if owner := find_owner(os.environ):
        with contextlib.suppress(OSError):
            os.chdir(owner.folder)
    # Builds parse a compiler's messages, so a fault of the cache is only counted.
    settings = read_settings(owner.url if owner else None)._replace(warns=False)
    os.chdir("/")
    boundary = Boundary(settings)
    Helper(boundary, settings.hooks("cc"), owner).serve(listener, boundary.close)
    os._exit(0)  # the owner is waiting, and Python's own teardown is slow


if __name__ == "__main__":
    main()

"""The client's log, and the one way in which an exception is swallowed into it.

A program's signal handler may raise anything, at any line, and that must reach the program. Its
TimeoutError looks just like that of a socket, so the traceback decides and the class does not.
"""

import contextlib
import os
import sys
from collections.abc import Iterator
from itertools import pairwise
from types import FrameType, TracebackType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from logging import Logger

# A framework's errors can come from C, or with the frames that raised them cut from the traceback.
_called_packages = {"cukiln", "torch"}
# A frontend wraps whatever is raised inside it, so its frames count as ours.
_our_modules = {"cukiln"}


def know_framework(package: str, frontend: str) -> None:
    """Names a package that we call, and the modules of its frontend, each by a prefix."""
    _called_packages.add(package)
    _our_modules.add(frontend)


def warn(message: str) -> None:
    # Not `warnings`, which `-W error` would turn into a failure of the program.
    _logger().warning("cuKiln: %s", message)


def debug(message: str, *arguments: object, error: BaseException | None = None) -> None:
    if os.environ.get("CUKILN_LOG_LEVEL", "").strip().lower() == "debug":
        import logging

        (logger := _logger()).setLevel(logging.DEBUG)
        if not logger.hasHandlers():
            logger.addHandler(logging.StreamHandler())
        logger.debug(f"cuKiln: {message}", *arguments, exc_info=error)


def swallow(error: Exception, activity: str) -> None:
    """Logs the traceback. If the program itself raised the error, it is raised again instead."""
    pass_on_interrupt(error)
    debug("%s failed", activity, error=error)


@contextlib.contextmanager
def swallowing(activity: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        swallow(error, activity)


def pass_on_interrupt(error: BaseException) -> None:
    """Raises the program's own exception, if `error` is one or was caused by one.

    Call this wherever an exception is about to be swallowed.
    """
    link: BaseException | None = error
    # The chain goes on to what the program was handling when it called us, which is not ours.
    while link and link.__traceback__ and _is_ours(link.__traceback__.tb_frame):
        if _is_interrupt(link, link.__traceback__):
            raise link from link.__cause__
        link = link.__cause__ or link.__context__


def _is_interrupt(error: BaseException, entry: TracebackType) -> bool:
    while entry.tb_next:
        if _is_handler(entry.tb_next.tb_frame, interrupted=entry.tb_frame):
            return True
        entry = entry.tb_next
    return _was_sent_by_another_thread(error, entry)


def _is_handler(frame: FrameType, interrupted: FrameType) -> bool:
    """Says whether a frame is that of a signal handler.

    A signal handler is given the signal's number and the frame that it interrupts.
    """
    import signal

    arguments: list[object] = []
    for value in frame.f_locals.values():
        arguments += value if type(value) is tuple else [value]
    if any(type(number) is int and given is interrupted for number, given in pairwise(arguments)):
        return True
    # It may have dropped its arguments.
    handlers = map(signal.getsignal, signal.valid_signals())
    return any(getattr(handler, "__code__", None) is frame.f_code for handler in handlers)


def _was_sent_by_another_thread(error: BaseException, last: TracebackType) -> bool:
    """Says whether another thread has raised the error in this one, as timeout libraries do.

    A class of theirs then comes from a line that raises nothing.
    """
    import opcode

    package = type(error).__module__.partition(".")[0]
    if package in sys.stdlib_module_names or package.startswith(tuple(_called_packages)):
        return False
    operation = opcode.opname[last.tb_frame.f_code.co_code[last.tb_lasti]]
    return "RAISE" not in operation


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(tuple(_our_modules))


def _logger() -> "Logger":
    import logging  # only now, since its import would add a tenth to a hit

    return logging.getLogger("cukiln")

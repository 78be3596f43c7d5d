"""Tells an exception that interrupted cuKiln's code from one that the code caused.

A program's signal handler may raise anything, at any line. Its TimeoutError looks just like that
of a socket, so the traceback decides and the class does not.
"""

import sys
from itertools import pairwise
from types import FrameType, TracebackType

# Their errors can come from C, or with the frames that raised them cut from the traceback.
_CALLED_PACKAGES = ("cukiln", "cuda", "torch", "triton")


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
    """A signal handler is given the signal's number and the frame that it interrupts."""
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
    """Timeout libraries do so: a class of theirs then comes from a line that raises nothing."""
    import opcode

    package = type(error).__module__.partition(".")[0]
    if package in sys.stdlib_module_names or package.startswith(_CALLED_PACKAGES):
        return False
    operation = opcode.opname[last.tb_frame.f_code.co_code[last.tb_lasti]]
    return "RAISE" not in operation


def _is_ours(frame: FrameType) -> bool:
    """The frontends count, since they wrap whatever is raised inside them."""
    name = str(frame.f_globals.get("__name__"))
    return name.startswith(("cukiln", "cuda.tile.", "triton.compiler.code_generator"))

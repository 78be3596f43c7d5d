"""What a child may do: resource limits, Landlock for files, and seccomp for everything else."""

import contextlib
import errno
import fcntl
import functools
import math
import os
import resource
import sys
import termios
from collections.abc import Callable
from typing import Any, NamedTuple

from py_landlock import AccessFs, Landlock, get_abi_version

from cukiln_compilers.compiler import Allowance
from cukiln_core.limits import MIB

_MAX_FILE = 512 * MIB
_SYSTEM_LIBRARIES = ("/usr", "/lib", "/lib64", "/bin", "/etc/ld.so.cache")
# An allowlist: no sockets, signals, tracing, or changes to modes, owners, limits or process groups.
_SYSCALLS = """
    access arch_prctl brk chdir clock_getres clock_gettime clock_nanosleep close close_range dup
    dup2 dup3 exit exit_group faccessat faccessat2 fadvise64 fchdir fstat fstatfs ftruncate futex
    getcwd getdents64 getegid geteuid getgid getpgrp getpid getppid getrandom getrlimit getrusage
    gettid gettimeofday getuid lseek lstat madvise mkdir mkdirat mmap mprotect mremap munmap
    nanosleep newfstatat pipe pipe2 poll ppoll pread64 pselect6 pwrite64 read readlink
    readlinkat readv rename renameat renameat2 restart_syscall rmdir rseq rt_sigaction
    rt_sigprocmask rt_sigreturn rt_sigsuspend sched_get_priority_max sched_get_priority_min
    sched_getaffinity sched_yield select set_robust_list set_tid_address sigaltstack stat statfs
    statx sysinfo time times umask uname unlink unlinkat wait4 waitid write writev
""".split()  # noqa: SIM905
_SYSCALLS_FOR_PROGRAMS = ("clone", "clone3", "execve", "fork", "vfork")
_OPEN_FLAGS = ((os.O_TRUNC, 0), (os.O_ACCMODE, os.O_WRONLY), (os.O_ACCMODE, os.O_RDWR))
_FCNTL_COMMANDS = ("F_DUPFD", "F_DUPFD_CLOEXEC", "F_GETFD", "F_SETFD", "F_GETFL", "F_SETFL")


class Limits(NamedTuple):
    seconds: float
    memory_bytes: int


def confine(folder: str, allowance: Allowance, limits: Limits, missing: list[str]) -> None:
    """Restricts this process for good, with every mechanism that is not `missing`."""
    for which, most in (
        (resource.RLIMIT_AS, limits.memory_bytes),
        (resource.RLIMIT_FSIZE, _MAX_FILE),
        (resource.RLIMIT_CORE, 0),
        # The supervisor enforces wall time. This still ends a child whose supervisor was killed.
        (resource.RLIMIT_CPU, math.ceil(limits.seconds) * (os.cpu_count() or 1)),
    ):
        _, ceiling = resource.getrlimit(which)
        allowed = most if ceiling == resource.RLIM_INFINITY else min(most, ceiling)
        resource.setrlimit(which, (allowed, allowed))
    for name, restrict in _MECHANISMS.items():
        if name not in missing:
            restrict(folder, allowance)


def prepare_to_confine() -> None:
    """Does once what each child would repeat. Both libraries run `ldconfig` as they load.

    `find_missing` reports what fails here.
    """
    with contextlib.suppress(Exception):
        get_abi_version()
    with contextlib.suppress(Exception):
        for starts_programs in (False, True):
            _syscall_filter(starts_programs)


def find_missing(folder: str) -> list[str]:
    """Names each mechanism that this machine does not offer, by trying it in a child."""
    missing = []
    for name, restrict in _MECHANISMS.items():
        if (child := os.fork()) == 0:
            try:
                restrict(folder, Allowance([], starts_programs=False))
                os._exit(0)
            finally:
                os._exit(1)
        if os.waitpid(child, 0)[1] != 0:
            missing.append(name)
    return missing


def _restrict_files(folder: str, allowance: Allowance) -> None:
    python = [os.path.join(prefix, "lib") for prefix in (sys.base_prefix, sys.prefix)]
    system = (*_SYSTEM_LIBRARIES, *python, "/dev/urandom") if allowance.reads_system else ()
    wanted = (*system, *allowance.readable)
    readable = [path for path in wanted if os.path.exists(path)]
    read = AccessFs.READ_FILE | AccessFs.EXECUTE
    rules = Landlock(strict=False).allow_read_write(folder)
    rules.add_path_rule(*filter(os.path.isdir, readable), access=read | AccessFs.READ_DIR)
    rules.add_path_rule(*(path for path in readable if not os.path.isdir(path)), access=read)
    rules.add_path_rule(os.devnull, access=AccessFs.READ_FILE | AccessFs.WRITE_FILE)
    rules.apply()


def _restrict_syscalls(_: str, allowance: Allowance) -> None:
    _syscall_filter(allowance.starts_programs).load()


@functools.cache
def _syscall_filter(starts_programs: bool) -> Any:
    import pyseccomp as seccomp  # raises where libseccomp is not installed

    # ENOSYS, because libraries take it as a cue to try an older call.
    rules = seccomp.SyscallFilter(seccomp.ERRNO(errno.ENOSYS))
    for name in (*_SYSCALLS, *(_SYSCALLS_FOR_PROGRAMS if starts_programs else ())):
        if seccomp.resolve_syscall(seccomp.Arch.NATIVE, name) >= 0:
            rules.add_rule(seccomp.ALLOW, name)
    # Before Linux 6.2, Landlock lets a file be emptied by an `open` that does not ask to write.
    for name, position in (("open", 1), ("openat", 2)):
        for mask, flags in _OPEN_FLAGS:
            if seccomp.resolve_syscall(seccomp.Arch.NATIVE, name) >= 0:
                rules.add_rule(
                    seccomp.ALLOW, name, seccomp.Arg(position, seccomp.MASKED_EQ, mask, flags)
                )
    for command in _FCNTL_COMMANDS:
        rules.add_rule(seccomp.ALLOW, "fcntl", seccomp.Arg(1, seccomp.EQ, getattr(fcntl, command)))
    for request in (termios.FIOCLEX, termios.FIONCLEX):
        rules.add_rule(seccomp.ALLOW, "ioctl", seccomp.Arg(1, seccomp.EQ, request))
    rules.add_rule(seccomp.ALLOW, "prlimit64", seccomp.Arg(2, seccomp.EQ, 0))  # reading only
    return rules


_MECHANISMS: dict[str, Callable[[str, Allowance], None]] = {
    "landlock": _restrict_files,
    "seccomp": _restrict_syscalls,
}

"""`cukiln-cc COMPILER ARGUMENTS`: has the helper serve one call, or becomes the compiler.

Every call of a compiler starts this in a new Python, which shims run with no site-packages. So it
imports only built-in modules: `os`, `socket`, `signal` and `hashlib` would double its time.

Messages are tuples in `marshal`'s format, each after its length. The launcher sends the call, and
the helper answers with any number of the first two of these, and then one of the last two:

    (ALIVE,)                        the helper is at work
    (COMPILE, command, variables)   answered by (ALIVE, pid)s, and (DONE, status, stdout, stderr)
    (DONE, status, stdout, stderr)  the outputs are in place
    (REAL, note)                    run the call as it was given
"""

import _signal  # type: ignore[import-not-found]
import marshal
import posix
import sys
import time
from _blake2 import blake2b
from _socket import AF_UNIX, SO_PEERCRED, SOL_SOCKET, socket

ALIVE, COMPILE, DONE, REAL = "alive", "compile", "done", "real"
HEARTBEAT_SECONDS, SILENCE_SECONDS = 0.25, 6.0
# Shims start the launcher only while these name it.
PYTHON_VARIABLE, FOLDER_VARIABLE = "_CUKILN_PYTHON", "_CUKILN_LAUNCHER"
SHIMS_VARIABLE = "_CUKILN_SHIMS"

# Calls share a helper only if they agree in the variables that begin so.
_SETTINGS = (b"CUKILN_", b"_CUKILN_", b"HOME=", b"XDG_CACHE_HOME=", b"SSL_CERT_", b"LD_PRELOAD=")
_ENDING_SIGNALS = {_signal.SIGHUP, _signal.SIGINT, _signal.SIGQUIT, _signal.SIGTERM}
_IGNORED_BY_PYTHON = (_signal.SIGPIPE, _signal.SIGXFSZ)
_LENGTH_BYTES = 8
_HARD_LIMIT_COLUMN = 47
_TRIES = 3

Environment = dict[bytes, bytes]


def main() -> None:
    """Has the helper serve the call, or runs the real compiler.

    With no arguments a shim's Python only starts the helper, so that it is ready when needed.
    """
    if _signal.getsignal(_signal.SIGINT) is _signal.default_int_handler:
        _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
    command = [_encoded(word) for word in sys.argv[1:]]
    if sys.argv[0] != "-c" and (not command or command[0].startswith(b"-")):
        print("usage: cukiln-cc COMPILER [ARGUMENTS]", file=sys.stderr)
        print("Runs nvcc, gcc or clang through the cache at $CUKILN_URL.", file=sys.stderr)
        sys.exit(0 if command in ([b"-h"], [b"--help"]) else 2)
    environment = _first_environment()
    for _ in range(_TRIES):
        try:
            _be_served(command, environment)
            break
        except ConnectionError:  # the helper was just starting, or just ending
            time.sleep(0.01)
        except OSError:
            break
    if command:
        _become(command, without_shims(environment))


def send(peer: socket, *message: object) -> None:
    encoded = marshal.dumps(message)  # type: ignore[arg-type]
    peer.sendall(len(encoded).to_bytes(_LENGTH_BYTES) + encoded)


def receive(peer: socket) -> tuple:  # type: ignore[type-arg]
    return tuple(marshal.loads(_read(peer, int.from_bytes(_read(peer, _LENGTH_BYTES)))))


def is_own_user(peer: socket) -> bool:
    """Says whether the peer runs as this user.

    An abstract socket has no permissions, so both ends check this.
    """
    credentials = peer.getsockopt(SOL_SOCKET, SO_PEERCRED, 12)  # pid, uid and gid
    return int.from_bytes(credentials[4:8], sys.byteorder) == posix.geteuid()


def without_shims(environment: Environment) -> Environment:
    """Gives a real compiler's environment, in which the compilers that it starts meet no shim."""
    kept = {name: text for name, text in environment.items() if name != FOLDER_VARIABLE.encode()}
    if (shims := kept.get(SHIMS_VARIABLE.encode())) and b"PATH" in kept:
        folders = kept[b"PATH"].split(b":")
        kept[b"PATH"] = b":".join(each for each in folders if not each.startswith(shims + b"/"))
    return kept


def _be_served(command: list[bytes], environment: Environment) -> None:
    """Returns if the real compiler has to run."""
    began_at, helper = time.time(), _connect(environment)
    send(helper, command, posix.getcwdb(), without_shims(environment), posix.isatty(2), began_at)
    while command:
        kind, *rest = receive(helper)
        if kind == COMPILE:
            kind, *rest = _compile(helper, rest[0], without_shims(environment) | rest[1])
        if kind == DONE:
            _finish(*rest)
        if kind == REAL:
            _write(2, rest[0])
            return


def _compile(helper: socket, command: list[bytes], environment: Environment) -> tuple[object, ...]:
    """Gives the helper's last word. If the helper is lost, a good result still stands."""
    stdout, stderr = posix.memfd_create("stdout"), posix.memfd_create("stderr")
    status = _run(helper, command, environment, stdout, stderr)
    ran = DONE, status, *(posix.pread(fd, posix.fstat(fd).st_size, 0) for fd in (stdout, stderr))
    try:
        send(helper, *ran)
        while (answer := receive(helper))[0] == ALIVE:
            pass
    except OSError:
        return (REAL, b"") if status else ran
    return answer


def _run(helper: socket, command: list[bytes], environment: Environment, *outputs: int) -> int:
    """Runs the compiler, and gives its exit status.

    The compiler is our child, so that it has the caller's limits, terminal and job server.
    """
    heeded = {each for each in _ENDING_SIGNALS if _signal.getsignal(each) != _signal.SIG_IGN}
    awaited, ended_by = {*heeded, _signal.SIGCHLD}, 0
    inherited = _signal.pthread_sigmask(_signal.SIG_BLOCK, awaited)
    try:
        redirections = [(posix.POSIX_SPAWN_DUP2, fd, to) for to, fd in enumerate(outputs, 1)]
        how = {"file_actions": redirections, "setsigmask": inherited}
        child = posix.posix_spawn(
            command[0], command, environment, **how, setsigdef=_IGNORED_BY_PYTHON
        )
        while not (ended := posix.waitpid(child, posix.WNOHANG))[0]:
            try:  # noqa: SIM105
                send(helper, ALIVE, child)
            except OSError:
                pass
            received = _signal.sigtimedwait(awaited, HEARTBEAT_SECONDS)
            if received and received.si_signo in heeded:
                posix.kill(child, ended_by := received.si_signo)
    finally:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, inherited)
    if ended_by:
        _signal.raise_signal(ended_by)
    return posix.waitstatus_to_exitcode(ended[1])


def _finish(status: int, stdout: bytes, stderr: bytes) -> None:
    _write(1, stdout)
    _write(2, stderr)
    posix._exit(status)


def _become(command: list[bytes], environment: Environment) -> None:
    for number in _IGNORED_BY_PYTHON:
        _signal.signal(number, _signal.SIG_DFL)
    try:
        if b"/" in command[0]:
            posix.execve(command[0], command, environment)
        import os

        os.execvpe(command[0], command, environment)
    except OSError as error:
        said = b"cukiln-cc: cannot run %b: %b\n" % (command[0], _encoded(str(error.strerror)))
        _finish(127 if isinstance(error, FileNotFoundError) else 126, b"", said)


def _connect(environment: Environment) -> socket:
    address, helper = _address(environment), socket(AF_UNIX)
    helper.settimeout(SILENCE_SECONDS)
    if helper.connect_ex(address):
        _start_helper(address, environment)
        helper.connect(address)
    if not is_own_user(helper):
        raise PermissionError("another user has the helper's address")
    return helper


def _address(environment: Environment) -> bytes:
    """Gives the helper's address for this caller's settings, user and namespaces.

    The helper reads and writes the caller's files, so it must see them as the caller does.
    """
    lines = (b"%b=%b" % variable for variable in sorted(environment.items()))
    settings = [each for each in lines if each.startswith(_SETTINGS) or b"_proxy=" in each.lower()]
    posix.umask(umask := posix.umask(0o077))
    view = [posix.readlink(f"/proc/self/ns/{kind}") for kind in ("mnt", "pid", "user")]
    user = posix.geteuid(), posix.getegid(), posix.getgroups(), umask, posix.stat("/")[1:3]
    with open("/proc/self/limits", "rb") as file:  # builds often raise a soft one
        hard_limits = [line[_HARD_LIMIT_COLUMN:] for line in file]
    described = ascii([settings, view, user, hard_limits, sys.executable, __file__])
    return b"\0cukiln-cc-" + blake2b(described.encode(), digest_size=20).hexdigest().encode()


def _start_helper(address: bytes, environment: Environment) -> None:
    """Starts a helper at this address, unless another launcher does.

    Only one launcher can bind the address. Calls queue up there while the helper starts.
    """
    listener = socket(AF_UNIX)
    try:
        listener.bind(address)
        listener.listen(1024)
    except OSError:
        return
    if not (child := posix.fork()):
        try:
            posix.setsid()
            if not posix.fork():  # so that the compiler, which we may become, has no strange child
                _become_the_helper(listener, environment)
        finally:
            posix._exit(0)
    listener.close()
    posix.waitpid(child, 0)


def _become_the_helper(listener: socket, environment: Environment) -> None:
    """Replaces this process with the helper.

    It keeps none of the caller's pipes, since a build waits until those are closed.
    """
    posix.dup2(listener.fileno(), 0)
    nowhere = posix.open("/dev/null", posix.O_WRONLY)
    for descriptor in (1, 2):
        posix.dup2(nowhere, descriptor)
    posix.closerange(3, max(map(int, posix.listdir("/proc/self/fd"))) + 1)
    kept = {name: text for name, text in environment.items() if not name.startswith(b"PYTHON")}
    kept[b"PYTHONPATH"] = environment.get(b"_CUKILN_ROOTS") or environment.get(b"PYTHONPATH", b"")
    posix.execve(sys.executable, [sys.executable, "-P", "-Xutf8", "-m", "cukiln._helper"], kept)


def _first_environment() -> Environment:
    """Gives the environment with which this process was started.

    Python may have set LC_CTYPE since, which would change the compiler's messages.
    """
    try:
        with open("/proc/self/environ", "rb", buffering=0) as file:
            lines = [line.partition(b"=") for line in file.read().split(b"\0")]
    except OSError:
        return dict(posix.environ)
    return {name: text for name, _, text in lines if name}


def _read(peer: socket, size: int) -> bytearray:
    received = bytearray()
    while len(received) < size:
        if not (piece := peer.recv(min(size - len(received), 1 << 20))):
            raise ConnectionResetError("the other end has gone")
        received += piece
    return received


def _write(descriptor: int, content: bytes) -> None:
    try:
        while content:
            content = content[posix.write(descriptor, content) :]
    except OSError:  # a compiler does not fail for a closed stream either
        pass


def _encoded(text: str) -> bytes:
    return text.encode(sys.getfilesystemencoding(), "surrogateescape")

"""Both ends of tests/support/warm.py: the parent that forks, and a child's proxy.

    warm_parent.py parent SOCKET ENDING CODE runs CODE, and then forks a child for each proxy
    warm_parent.py proxy SOCKET FD WORD...   stands for `python WORD...`, and writes its pid to FD

The proxy starts often, so this file imports little.
"""

import _signal
import _socket
import marshal
import os
import sys

_MAX_REQUEST = 1 << 20
_STREAMS = b"".join(stream.to_bytes(4, sys.byteorder) for stream in range(3))


def _be_the_proxy(address, pid_file, *words):
    """Lends the child its surroundings, and ends as the child did."""
    connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    connection.connect(address)
    request = marshal.dumps((words, dict(os.environ), os.getcwd(), os.umask(0)))
    connection.sendmsg([request], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, _STREAMS)])
    pid = connection.recv(99)
    if pid_file != "-":
        os.write(int(pid_file), pid)
    if (status := int(connection.recv(99))) < 0:
        if -status != _signal.SIGKILL:
            _signal.signal(-status, _signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


def _be_the_parent(address, code):
    """Returns only in a child, with its words. Ends when its standard input does."""
    import gc
    import select
    import socket

    gc.disable()
    exec(code, {})
    gc.freeze()  # a collection in a child would copy every page that it visits
    gc.enable()
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address)
        listener.listen(64)
        _signal.signal(_signal.SIGCHLD, _signal.SIG_IGN)
        print("ready", *{name.partition(".")[0] for name in sys.modules}, flush=True)
        while listener in select.select([listener, 0], [], [])[0]:
            connection, _ = listener.accept()
            if not os.fork():
                break
            connection.close()
        else:
            os._exit(0)
    _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)
    with connection:
        if child := os.fork():
            try:
                connection.send(b"%d" % child)
                connection.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            finally:
                os._exit(0)
        request, streams, _, _ = socket.recv_fds(connection, _MAX_REQUEST, 3)
    words, variables, folder, umask = marshal.loads(request)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(folder)
    os.umask(umask)
    return words


def _run_as_python_would(*words):
    import runpy
    import site
    import tempfile

    tempfile.tempdir = None
    sys.dont_write_bytecode = bool(os.environ.get("PYTHONDONTWRITEBYTECODE"))
    named = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    sys.path[:] = dict.fromkeys([*named, *sys.path])
    sys.modules.pop("sitecustomize", None)
    site.execsitecustomize()
    match words:
        case "-P", "-m", module, *arguments:
            sys.argv[1:] = arguments
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case "-P", "-c", code:
            sys.argv[:] = ["-c"]
            exec(compile(code, "<string>", "exec"), {"__name__": "__main__"})
        case script, *arguments:
            sys.argv[1:] = arguments
            sys.path.insert(0, os.path.dirname(script))
            runpy.run_path(script, run_name="__main__")


def _serve(address, ending, code):
    import atexit
    import gc

    def end_without_freeing():
        """Freeing PyTorch or Triton would copy most of the parent's pages, one fault at a time."""
        if has_succeeded and ending == "quick":
            gc.collect()  # closes the program's files
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(0)

    has_succeeded = False
    atexit.register(end_without_freeing)  # first, so that it runs after every other handler
    _run_as_python_would(*_be_the_parent(address, code))
    has_succeeded = True


if __name__ == "__main__":
    (_be_the_proxy if sys.argv[1] == "proxy" else _serve)(*sys.argv[2:])

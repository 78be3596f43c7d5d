"""Load from wrk, and nginx as the peer. Both must be on PATH."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.bench import Bench, running, wait_until

_SCRIPT = """
local requests = {}
function init(arguments)
  math.randomseed(tonumber(arguments[2]))
  for key in io.lines(arguments[1]) do
    requests[#requests + 1] = wrk.format("GET", "/v1/entries/" .. key)
  end
  if arguments[3] ~= "" then
    wrk.headers["Content-Type"] = "application/json"
    requests = {wrk.format("POST", "/v1/prefetch", nil, arguments[3])}
  end
end
function request() return requests[math.random(#requests)] end
function done(summary, latency)
  local e = summary.errors
  io.write(string.format("[%d, %d, %f, %f]\\n", e.status + e.connect + e.read + e.write,
    summary.requests, summary.requests / summary.duration * 1e6,
    latency:percentile(50) / 1e6))
end
"""
_NGINX = """
daemon off; master_process off; pid {folder}/pid; events {{}}
http {{
  access_log off; sendfile on; tcp_nopush on; keepalive_requests 1000000000;
  {temporary}
  server {{ listen 127.0.0.1:{port}; root {folder}; }}
}}
"""


class Load(NamedTuple):
    requests: int
    rate: float
    median: float


class Wrk:
    """Asks for entries at random among `keys`, or else posts the body of a `prefetch`."""

    def __init__(
        self, bench: Bench, url: str, token: str, keys: Iterable[str], prefetch: str = ""
    ) -> None:
        self._prefetch = prefetch
        folder = Path(bench.folder())
        (script := folder / "script.lua").write_text(_SCRIPT)
        (listed := folder / "keys").write_text("\n".join(keys))
        headers = ["-H", f"Authorization: Bearer {token}", "-H", "CuKiln-Job: benchmark"]
        self._arguments = [*headers, "-s", str(script), url, "--", str(listed)]

    def run(self, connections: int, seconds: int = 2) -> Load:
        command = [_found("wrk"), "-t1", f"-c{connections}", f"-d{seconds}s", *self._arguments]
        seed = str(int.from_bytes(os.urandom(3)))
        output = subprocess.check_output([*command, seed, self._prefetch])
        errors, *figures = json.loads(output.splitlines()[-1])
        assert not errors, output
        return Load(*figures)


@contextlib.contextmanager
def nginx_serving(bench: Bench, key: str, content: bytes) -> Iterator[str]:
    folder = Path(bench.folder())
    (folder / "v1/entries").mkdir(parents=True)
    (folder / "v1/entries" / key).write_bytes(content)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    kinds = ("client_body", "fastcgi", "proxy", "scgi", "uwsgi")
    temporary = "".join(f"{kind}_temp_path {folder};" for kind in kinds)
    (config := folder / "conf").write_text(
        _NGINX.format(folder=folder, port=port, temporary=temporary)
    )
    with running([_found("nginx"), "-e", "stderr", "-c", str(config)], bench.environment):
        wait_until((folder / "pid").exists)
        yield f"http://127.0.0.1:{port}"


def _found(program: str) -> str:
    if not (path := shutil.which(program) or shutil.which(program, path="/usr/sbin")):
        raise SystemExit(f"this benchmark needs {program} on PATH")
    return path

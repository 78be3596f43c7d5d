"""Builds entries with the real compilers, and hands them to a server as a client would."""

import contextlib
import functools
import json
from typing import NamedTuple

from cukiln_compilers.compiler import Output
from cukiln_compilers.nvrtc.compiler import NVRTC
from cukiln_compilers.nvrtc.request import NvrtcRequest
from cukiln_compilers.triton.compiler import TRITON
from cukiln_compilers.triton.request import TritonSourceRequest
from cukiln_core.entries import CachedResult, Entry, IntermediateEntry, encode_entry
from cukiln_core.mode import Optimized
from cukiln_core.replies import frame
from cukiln_core.requests import Assembly, Request, key_of
from tests.support import warm
from tests.support.kernels import new_number
from tests.support.nvrtc import direct, storing
from tests.support.service import CUKILN

NO_WORKERS_COMPILER = "c" * 64
AS_BYTES = {"Content-Type": "application/octet-stream"}


class Built(NamedTuple):
    request: Request
    entry: Entry

    @property
    def key(self):
        return key_of(self.request)

    @property
    def body(self):
        return frame(self.request.to_json(), encode_entry(self.entry))

    def but(self, **members):
        return self._replace(entry=self.entry._replace(**members))


def with_nvrtc(source=None, compiler=NO_WORKERS_COMPILER, target="sm_90", **fields):
    assembly = Assembly(compiler, target, Optimized(3, False), False)
    request = NvrtcRequest(assembly, source or storing(), None, [], {}, [], [], {}, "")
    request = request._replace(**fields)
    ptx, cubin = direct(request.source, *request.flags)
    said = {"log": "", "extras": json.dumps({"ptx": ptx, "lowered_names": {}})}
    return Built(request, NVRTC.entry(request, Output(said, cubin or b""), 0.25))


def triton_stages(kernel=None, compiler=NO_WORKERS_COMPILER, padding=0):
    """Gives both stages of a Triton kernel. A server cannot tell that the cubin is NVRTC's."""
    kernel = kernel or f"kernel_{new_number()}"
    assembly = Assembly(compiler, "sm_90", Optimized(3, False), False)
    stages = ["ttir", "ttgir", "llir", "ptx", "cubin"]
    reached = [f"{kernel} {new_number()}"]
    source = TritonSourceRequest(
        assembly, kernel, stages, {"num_warps": 4}, {}, (), "f" * 64, ["x: *fp32"], reached, {}
    )
    ir = f"module {{ tt.func public @{kernel}() {{ tt.return }} }}" + " " * padding
    lowering = source.with_ir(ir, {})
    last = TRITON.entry(lowering, Output({"extras": "{}"}, _any_cubin()), 0.5)
    details = {"files": {}, "source_hash": "a" * 64, "tritons_key": "3.6.0"}
    first = IntermediateEntry(key_of(source), assembly, last.key, 0.1, ir.encode(), details)
    return Built(source, first), Built(lowering, last)


@functools.cache
def _any_cubin():
    return direct(storing(), "--gpu-architecture=sm_90")[1]


def bearing(secret):
    return {"Authorization": f"Bearer {secret}"}


def create_token(folder, name, *flags):
    made = warm.run([*CUKILN, "token", "create", name, *flags, "--data-dir", str(folder)])
    assert made.returncode == 0, made.stderr
    return bearing(made.stdout.strip())


def upload(service, built, headers=None, body=None, **query):
    return service.http.post(
        f"/v1/uploads/{built.request.route}",
        content=built.body if body is None else body,
        headers=AS_BYTES | (headers or {}),
        params=query,
    )


def is_stored_by(service, built, headers=None, **query):
    response = upload(service, built, headers, **query)
    assert response.status_code == 200, response.text
    return response.json()["stored"]


def fetch(service, key, headers=None):
    response = service.http.get(f"/v1/entries/{key}", headers=headers)
    return None if response.status_code == 404 else CachedResult.from_bytes(response.content, key)


def ask(service, request, headers=None, **query):
    path = f"/v1/compile/{request.route}"
    return service.http.post(path, json=request.to_json(), headers=headers, params=query)


def take_lease(service, request, headers=None, lease="if_no_worker"):
    return ask(service, request, headers, lease=lease).raise_for_status().json()["lease"]


def renew(service, key, lease, release=False, headers=None):
    body = {"lease": lease, "release": release}
    return service.http.post(f"/v1/leases/{key}", json=body, headers=headers)


class Waiting:
    """A compile request that the server has begun to answer with heartbeats."""

    def __init__(self, service, request, headers=None, **query):
        self._exits = contextlib.ExitStack()
        path, sent = f"/v1/compile/{request.route}", request.to_json()
        stream = service.http.stream("POST", path, json=sent, headers=headers, params=query)
        self._pieces = self._exits.enter_context(stream).raise_for_status().iter_bytes()
        self._rest = next(self._pieces)
        assert self._rest.startswith(b'{"state":"running"}\n'), self._rest

    def end(self):
        """Gives the last line, and the bytes that follow it."""
        with self._exits:
            rest = self._rest + b"".join(self._pieces)
        while True:
            line, _, rest = rest.partition(b"\n")
            if "state" not in json.loads(line):
                return json.loads(line), rest

    def leave(self):
        self._exits.close()

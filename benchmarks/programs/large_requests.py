"""Sends requests of nearly 8 MiB for ever, a good one and a bad one in turn: `NVRTC`."""

import json
import os
import secrets
import sys

from cukiln._transport.http import Http
from cukiln_compilers.nvrtc.request import NvrtcRequest
from cukiln_core.limits import MAX_REQUEST_BYTES, MAX_RESULT_BYTES
from cukiln_core.mode import MODES
from cukiln_core.requests import Assembly

_SIZE = MAX_REQUEST_BYTES - 1000


def main(nvrtc: str) -> None:
    os.nice(19)  # it stands for other machines
    http = Http(os.environ["CUKILN_URL"], os.environ["CUKILN_TOKEN"])
    source = f"/*{'x' * _SIZE}*/ __global__ void kernel_NAME() {{}}"
    assembly = Assembly(nvrtc, "sm_90", MODES["O3"], False)
    good = json.dumps(
        NvrtcRequest(assembly, source, None, [], {}, [], [], {}, "").to_json()
    ).encode()
    bad = b'{"functions":[' + b"{}," * (_SIZE // 3) + b"{}]}"
    print("ready", flush=True)
    while True:
        new = good.replace(b"NAME", secrets.token_hex(8).encode())
        for route, body, status in (("nvrtc", new, 200), ("source", bad, 422)):
            with http.request(f"/v1/compile/{route}", body, silence=120) as reply:
                assert reply.status == status and b'"failure"' not in reply.read_rest(
                    MAX_RESULT_BYTES
                )


if __name__ == "__main__":
    main(sys.argv[1])

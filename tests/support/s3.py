"""A real S3 server: SeaweedFS, on loopback."""

import contextlib
import json
import secrets

import obstore
from obstore.exceptions import BaseError
from obstore.store import S3Store

from tests.support.farm import Part, free_ports
from tests.support.service import wait_until


class S3:
    def __init__(self, folder):
        ports, self.secret = free_ports(), secrets.token_hex(16)
        keys = {"accessKey": "cukiln", "secretKey": self.secret}
        user = {"name": "cukiln", "credentials": [keys], "actions": ["Admin", "Read", "Write"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        port = next(ports)
        command = ["weed", "server", "-ip=127.0.0.1", "-dir=.", "-master.telemetry=false", "-s3"]
        command += ["-s3.config=s3.json", f"-s3.port={port}", "-s3.port.iceberg=0"]
        command += ["-master.volumeSizeLimitMB=64", "-volume.max=20", "-volume.minFreeSpace=0"]
        command += [f"-{part}.port={next(ports)}" for part in ("master", "volume", "filer")]
        command += [f"-{p}.port.grpc={next(ports)}" for p in ("master", "volume", "filer", "s3")]
        self.part = Part("s3", command, {}, ["true"], folder, port)
        self.variables = {
            "CUKILN_STORE_URL": "s3://kernels/farm",
            "AWS_ENDPOINT": f"http://127.0.0.1:{port}",
            "AWS_ALLOW_HTTP": "true",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "cukiln",
            "AWS_SECRET_ACCESS_KEY": self.secret,
        }
        self.objects = S3Store(
            "kernels",
            prefix="farm",
            endpoint=self.variables["AWS_ENDPOINT"],
            access_key_id="cukiln",
            secret_access_key=self.secret,
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.part.kill()

    def start(self):
        """It makes the bucket at an admin's first write."""
        self.part.start().await_health()

        def takes_a_write():
            with contextlib.suppress(BaseError, OSError):
                return obstore.put(self.objects, "ready", b"!")

        wait_until(takes_a_write, 120)

    def paths(self):
        """Lists the entries. A server that gave up waiting at its start may have left its probe."""
        listed = [each["path"] for each in obstore.list(self.objects, "entries").collect()]
        return [path for path in listed if path != "entries/probe"]

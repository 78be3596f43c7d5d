"""Verifying and purging on Postgres, across two servers that require tokens."""

import httpx

from cukiln_core.requests import digest_of_key
from tests.stories.test_ci import command
from tests.support.farm import SERVERS, Farm
from tests.support.kernels import signature
from tests.support.service import CUKILN, wait_until


def test_a_purge_reaches_the_other_server_and_needs_an_admin(new_client, cold):
    asked, other = SERVERS
    with Farm() as farm:
        client = new_client(farm.url(asked), CUKILN_TOKEN=farm.token, CUKILN_STRICT=1)
        result = client.compile(cold(), signature(), "sm_90")
        key, assembler = result.key, farm.get(asked, "/v1/toolchains").json()["chosen"]["assembler"]
        assert farm.get(other, f"/v1/entries/{key}").status_code == 200
        assert command("verify", "--url", farm.url(asked)).returncode == 0

        secret = farm[asked].run(*CUKILN, "token", "create", "ci", "--role", "compile").stdout
        headers = {"Authorization": f"Bearer {secret.strip()}"}
        with httpx.Client(base_url=farm.url(asked), headers=headers, trust_env=False) as http:
            wait_until(lambda: http.get("/v1/purges").status_code == 200)
            refused = [
                http.get("/v1/sample"),
                http.get(f"/v1/requests/{key}/export"),
                http.post(f"/v1/requests/{key}/verify"),
                http.post("/v1/purges", json={"key": key}),
            ]
        assert {response.status_code for response in refused} == {403}

        conditions = {"kernel": "kernel", "toolchain": assembler[:8], "older_than": 0}
        assert farm.post(asked, "/v1/purges", conditions).json()["stored"] == 2
        wait_until(lambda: digest_of_key(key) in farm.get(other, "/v1/purges").json()["digests"])
        assert farm.get(other, f"/v1/entries/{key}").status_code == 404

        assert farm.sql("SELECT 1 FROM requests")
        farm.post(other, "/v1/purges", conditions | {"source": True}).raise_for_status()
        assert not farm.sql("SELECT 1 FROM requests")

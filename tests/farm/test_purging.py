"""Verifying and purging on Postgres, across two servers that require tokens."""

from types import SimpleNamespace

import httpx

from cukiln_core.requests import digest_of_key
from tests.stories.test_ci import command
from tests.support.farm import SERVERS, Farm
from tests.support.kernels import signature
from tests.support.service import CUKILN, wait_until
from tests.support.uploads import Waiting, bearing, is_stored_by, take_lease, triton_stages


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


def test_an_upload_reaches_the_other_server_and_so_does_the_purge_of_its_token():
    first, last = triton_stages()
    with Farm() as farm, httpx.Client(trust_env=False) as one, httpx.Client(trust_env=False) as two:
        secret = farm[SERVERS[0]].run(*CUKILN, "token", "create", "ci", "--upload").stdout
        for http, server in zip((one, two), SERVERS, strict=True):
            http.base_url, http.headers = farm.url(server), bearing(secret.strip())
            wait_until(lambda http=http: http.get("/v1/purges").is_success)
        holder, other = SimpleNamespace(http=one), SimpleNamespace(http=two)
        lease, waiter = take_lease(holder, last.request), Waiting(other, last.request)
        assert is_stored_by(holder, last, lease=lease)
        assert waiter.end()[0]["outcome"] == "joined"
        assert is_stored_by(other, first)
        assert two.get(f"/v1/entries/{first.key}").is_success  # so that its memory has it

        def listed(path):
            return farm.get(SERVERS[1], path).raise_for_status().json()

        wait_until(lambda: listed("/v1/stats")["uploads"] == 2)
        assert [each["key"] for each in listed("/v1/requests")] == [first.key]
        [row] = listed("/v1/dashboard/entries")["rows"]
        assert (row["writer"], row["last_writer"]) == ("token ci", "token ci")
        assert farm.post(SERVERS[0], "/v1/purges", {"writer": "token ci"}).json()["stored"] == 2
        for built in (first, last):
            wait_until(lambda b=built: two.get(f"/v1/entries/{b.key}").status_code == 404)

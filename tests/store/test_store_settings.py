"""A store that refuses its settings stops the start, and one that is only away does not."""

import asyncio
import os

import pytest

from cukiln_core.errors import ConfigurationError
from cukiln_store.folder_store import FolderStore
from cukiln_store.object_store import ObjectStore
from cukiln_store.store import StoreError
from tests.server.test_settings import serve
from tests.support.network import unused_url
from tests.support.scripted_s3 import ScriptedS3

URL = "s3://kernels/farm"


@pytest.fixture
def s3(monkeypatch):
    with ScriptedS3() as server:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, text in server.variables.items():
            monkeypatch.setenv(name, text)
        yield server


def refusal():
    with pytest.raises(ConfigurationError) as caught:
        asyncio.run(ObjectStore(URL).check_settings())
    assert "hunter2" not in str(caught.value) and "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("AWS_ENDPOINT", "127.0.0.1:{port}"),
        ("AWS_ENDPOINT", "http://127.0.0.1:{port}\n"),
        ("AWS_ENDPOINT", "http://127.0.0.1:99999"),
        ("AWS_ENDPOINT", "https://127.0.0.1:{port}"),
        ("AWS_ENDPOINT_URL", "127.0.0.1:{port}"),
        ("AWS_ACCESS_KEY_ID", "cukiln\n"),
        ("AWS_SECRET_ACCESS_KEY", "hunter2\r\n"),
        ("AWS_SESSION_TOKEN", "hunter2\n"),
        ("AWS_REGION", "us/east"),
        ("AWS_ALLOW_HTTP", "false"),
        ("AWS_ALLOW_HTTP", "maybe"),
        ("AWS_TIMEOUT", "soon"),
        ("AWS_SERVER_SIDE_ENCRYPTION", "strong"),
    ],
)
def test_a_bad_variable_is_named(s3, monkeypatch, name, text):
    monkeypatch.setenv(name, text.format(port=s3.server_port))
    assert name in refusal()


@pytest.mark.parametrize(
    ("action", "status", "code", "advice"),
    [
        ("list", 404, "NoSuchBucket", "NoSuchBucket: No; check the bucket"),
        ("list", 403, "SignatureDoesNotMatch", "SignatureDoesNotMatch: No; check AWS_SECRET"),
        ("list", 400, "AuthorizationHeaderMalformed", "check AWS_REGION"),
        ("list", 301, "PermanentRedirect", "check AWS_REGION"),
        *((each, 403, "AccessDenied", "rights") for each in ("list", "write", "read", "delete")),
    ],
)
def test_a_refusal_gives_the_action_and_the_cause(s3, action, status, code, advice):
    s3.refusals[action] = status, code
    said = refusal()
    assert said.startswith(f"cannot {action} objects") and advice in said


def test_a_store_that_is_sound_busy_full_or_away_lets_the_server_start(s3, monkeypatch, caplog):
    for refusals in ({}, {"list": (503, "SlowDown")}, {"write": (403, "QuotaExceeded")}):
        s3.refusals = refusals
        asyncio.run(ObjectStore(URL).check_settings())
    monkeypatch.setenv("AWS_ENDPOINT", unused_url())
    asyncio.run(ObjectStore(URL).check_settings())
    causes = "SlowDown", "QuotaExceeded", "Connection refused; check AWS_ENDPOINT"
    assert all(cause in said for cause, said in zip(causes, caplog.messages, strict=True))


def test_a_bucket_that_goes_later_is_an_error_and_no_miss(s3):
    assert asyncio.run(ObjectStore(URL).get_many(["a" * 64])) == [None]
    s3.refusals["read"] = 404, "NoSuchBucket"
    with pytest.raises(StoreError, match="NoSuchBucket"):
        asyncio.run(ObjectStore(URL).get_many(["a" * 64]))


def test_the_server_exits_with_status_2(s3, tmp_path):
    s3.refusals["list"] = 403, "InvalidAccessKeyId"
    ran = serve(tmp_path, {"CUKILN_STORE_URL": URL})
    assert (ran.returncode, ran.stderr.count("\n"), ran.stdout) == (2, 1, "")
    assert "AWS_ACCESS_KEY_ID" in ran.stderr


@pytest.mark.parametrize(
    ("url", "name", "text", "suspect"),
    [
        ("az://kernels", "AZURE_STORAGE_ACCOUNT_KEY", "hunter2!", "AZURE_STORAGE_ACCOUNT_KEY"),
        ("gs://kernels", "GOOGLE_SERVICE_ACCOUNT_KEY", '"hunter2"', "GOOGLE_SERVICE_ACCOUNT"),
        ("s3://kernels/a//b", "AWS_REGION", "us-east-1", "--store-url"),
        (URL, "AWS_USER_AGENT", "agent\n", "AWS_USER_AGENT"),
    ],
)
def test_what_is_refused_before_any_request_is_not_blamed_on_the_endpoint(
    s3, monkeypatch, url, name, text, suspect
):
    for each in ("AZURE_STORAGE_ENDPOINT", "GOOGLE_BASE_URL"):
        monkeypatch.setenv(each, s3.variables["AWS_ENDPOINT"])
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "cukiln")
    monkeypatch.setenv(name, text)
    with pytest.raises(ConfigurationError, match=f"; check {suspect}") as caught:
        ObjectStore(url)
    assert "hunter2" not in str(caught.value)


def test_a_file_in_the_place_of_a_folders_entries_stops_the_start(tmp_path):
    (tmp_path / "entries").touch()
    with pytest.raises(ConfigurationError, match="entries: Not a directory"):
        asyncio.run(FolderStore(str(tmp_path)).check_settings())

"""What docker-compose.yml promises. test_faults.py runs its commands and health checks."""

import json
import re

import pytest

from tests.support.farm import PASSWORDS, ROOT, compose_config

SECRETS = {name: f"the-{name.lower()}" for name in PASSWORDS}


def services_of(*flags, **variables):
    described = compose_config(SECRETS | variables, *flags)
    assert (described.returncode, described.stderr) == (0, "")
    return json.loads(described.stdout)["services"]


@pytest.fixture(scope="module")
def services():
    return services_of("--profile", "gpu")


@pytest.mark.parametrize("name", PASSWORDS)
def test_no_password_has_a_default(name):
    without = {other: value for other, value in SECRETS.items() if other != name}
    for variables in (without, without | {name: ""}):
        refused = compose_config(variables)
        assert refused.returncode != 0 and name in refused.stderr


def test_every_service_has_a_health_check_restarts_and_is_not_root(services):
    assert set(services) == {"server", "worker", "gpu-worker", "cache", "queue", "postgres"}
    for service in services.values():
        assert service["healthcheck"]["test"] and service["restart"] == "unless-stopped"
        assert service["user"].partition(":")[0] not in ("", "0", "root")
        assert service["cap_drop"] == ["ALL"]
    assert f"\nUSER {services['server']['user']}\n" in (ROOT / "Dockerfile").read_text()


def test_only_the_server_is_published_and_on_loopback_unless_asked(services):
    assert [name for name, service in services.items() if "ports" in service] == ["server"]
    assert services["server"]["ports"][0]["host_ip"] == "127.0.0.1"
    (port,) = services_of(PUBLISH_AT="0.0.0.0:9000")["server"]["ports"]
    assert (port["host_ip"], port["published"], port["target"]) == ("0.0.0.0", "9000", 8470)


def test_workers_scale_and_know_nothing_of_sql(services):
    assert services_of(WORKER_REPLICAS="7")["worker"]["deploy"]["replicas"] == 7
    for name in ("worker", "gpu-worker"):
        assert SECRETS["POSTGRES_PASSWORD"] not in json.dumps(services[name])
        assert not set(services[name]["networks"]) & set(services["postgres"]["networks"])


def test_only_the_gpu_profile_asks_for_a_gpu(services):
    assert "nvidia" not in json.dumps(services_of())
    (device,) = services["gpu-worker"]["deploy"]["resources"]["reservations"]["devices"]
    assert device["capabilities"] == ["gpu"]
    for same in ("command", "environment", "healthcheck"):
        assert services["gpu-worker"][same] == services["worker"][same]


def test_the_cache_sql_and_the_store_are_kept_in_volumes(services):
    for name in ("cache", "postgres", "server"):
        assert [volume["type"] for volume in services[name]["volumes"]] == ["volume"]


def test_the_image_is_given_every_package_and_nothing_else():
    rules = (ROOT / ".dockerignore").read_text().splitlines()
    packaged = set(re.findall(r'"(\w+)/cukiln\w*",', (ROOT / "pyproject.toml").read_text()))
    assert "*" in rules
    kept = {rule[1:] for rule in rules if rule.startswith("!")}
    assert kept == packaged | {"pyproject.toml", "README.md"}


def test_the_gpu_worker_runs_the_workers_image_and_every_build_has_the_arguments(services):
    assert services["gpu-worker"]["image"] == services["worker"]["image"]
    assert not services["worker"]["build"].get("args")  # so the Dockerfile's defaults hold
    names = re.findall(r"^ARG (\w+)", (ROOT / "Dockerfile").read_text(), re.M)
    given = services_of("--profile", "gpu", **(arguments := dict.fromkeys(names, "1 2")))
    for name in ("server", "worker", "gpu-worker"):
        assert given[name]["build"]["args"] == arguments

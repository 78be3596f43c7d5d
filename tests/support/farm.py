"""The farm of docker-compose.yml as plain processes on loopback, with the queue behind TLS."""

import asyncio
import contextlib
import fcntl
import functools
import getpass
import grp
import json
import os
import random
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import psycopg
import rattler
import redis
import trustme

from cukiln_core.jobs import WORKERS_HASH
from tests.support import warm
from tests.support.network import Relay
from tests.support.service import CUKILN, is_gone, of_the_living, wait_until, with_known_compilers

ROOT = Path(__file__).parents[2]
PASSWORDS = ("CACHE_PASSWORD", "QUEUE_PASSWORD", "POSTGRES_PASSWORD")
SERVERS = ("server-1", "server-2")
WORKERS = ("worker-1", "worker-2")

_PACKAGES = (
    *("postgresql 18.*", "valkey-server 9.*", "docker-compose >=2", "bubblewrap"),
    *("seaweedfs 4.*", "nginx", "traefik 3.*"),
)
# Postgres refuses to run as root.
_UNPRIVILEGED = {"user": "nobody", "group": 65534, "extra_groups": []} if os.getuid() == 0 else {}
_START_SECONDS = 120
_CHECK_AGAIN_SECONDS = 0.5  # each check starts a program, which would slow the part down


@functools.cache
def programs():
    """Installed once, and not under a home folder, which `nobody` may be unable to enter."""
    home = Path(tempfile.gettempdir(), f"cukiln-test-programs-{os.getuid()}")
    home.mkdir(mode=0o755, exist_ok=True)
    assert home.lstat().st_uid == os.getuid(), f"{home} belongs to another user"
    complete, wanted = home / "complete", "\n".join(_PACKAGES)
    with open(home / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not complete.exists() or complete.read_text() != wanted:
            with ThreadPoolExecutor() as pool:  # Playwright may have a loop running in this thread
                pool.submit(asyncio.run, _install(home / "prefix")).result()
            complete.write_text(wanted)
    return home / "prefix" / "bin"


async def _install(prefix):
    machine = rattler.VirtualPackage.detect()
    packages = await rattler.solve(["conda-forge"], _PACKAGES, virtual_packages=machine)
    await rattler.install(packages, prefix, show_progress=False)


def compose_config(variables, *flags):
    """`docker-compose config`, blind to the developer's own variables and .env."""
    command = [programs() / "docker-compose", "--env-file", os.devnull, *flags]
    command += ["--file", ROOT / "docker-compose.yml", "config", "--format", "json"]
    return subprocess.run(command, env=variables, capture_output=True, text=True)


def free_ports():
    # Below the ephemeral range, so that no connection takes the port of a part that is down.
    for port in random.SystemRandom().sample(range(20000, 32000), 12000):
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        yield port


class Part:
    """One container's process. Its log is a pipe, as in a container, so no full disk stops it."""

    def __init__(self, name, command, variables, check, folder, port=None, account=None):
        self.name, self.port, self.variables = name, port, variables
        self._command, self._check, self._account = command, check, account or {}
        self._folder = folder
        self._said = []
        self.process = None

    @property
    def log(self):
        return b"".join(self._said).decode(errors="replace")

    @property
    def is_running(self):
        return self.process is not None and self.process.poll() is None

    def start(self):
        self.process = warm.popen(
            self._command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **self._surroundings()
        )
        threading.Thread(target=self._listen, args=(self.process.stdout,), daemon=True).start()
        return self

    def run(self, *command):
        """As `docker compose run` does."""
        return warm.run(command, **self._surroundings())

    def await_health(self):
        def is_healthy():
            assert self.is_running, f"{self.name} has ended:\n{self.log}"
            if not self._is_listening():
                return False
            if has_failed := self.run(*self._check).returncode:
                time.sleep(_CHECK_AGAIN_SECONDS)
            return not has_failed

        wait_until(is_healthy, _START_SECONDS)

    def family(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            first = psutil.Process(self.process.pid)
            return [first, *first.children(recursive=True)]
        return []

    def kill(self):
        """With all its children, as when a container is killed."""
        if not self.is_running:
            return
        psutil.Process(self.process.pid).suspend()
        family = self.family()
        of_the_living(family, psutil.Process.kill)
        self.process.wait()
        wait_until(lambda: all(map(is_gone, family)))

    def stop(self):
        # Cleanly if it can, since a killed Postgres leaves its shared memory behind.
        if self.is_running and self.name == "postgres":
            self.run("pg_ctl", "stop", "--mode", "immediate")
        self.kill()

    def limit_files(self, size):
        """At 0 every write to a file fails. A real full disk would need the right to mount."""
        for member in self.family():
            self.run("prlimit", f"--pid={member.pid}", f"--fsize={size}:")

    def _is_listening(self):
        with socket.socket() as probe:
            return not self.port or probe.connect_ex(("127.0.0.1", self.port)) == 0

    def _surroundings(self):
        path = os.pathsep.join([str(programs()), os.environ.get("PATH", os.defpath)])
        variables = os.environ | {"PATH": path, "TMPDIR": str(self._folder)} | self.variables
        return {"env": variables, "cwd": self._folder, "stdin": subprocess.DEVNULL, **self._account}

    def _listen(self, pipe):
        with pipe:
            self._said.extend(iter(pipe.read1, b""))


def nginx(folder, port, http):
    kinds = ("client_body", "fastcgi", "proxy", "scgi", "uwsgi")
    folders = "".join(f"{kind}_temp_path {folder};" for kind in kinds)
    (config := folder / "nginx.conf").write_text(
        f"user {getpass.getuser()} {grp.getgrgid(os.getgid()).gr_name};"
        f"daemon off; master_process off; pid {folder}/pid; events {{}}"
        f"http {{ access_log off; {folders} {http} }}"
    )
    return Part("nginx", ["nginx", "-e", "stderr", "-c", config], {}, ["true"], folder, port)


def is_named(worker, name):
    return str(worker.process.pid) in name.split("-")


class Farm:
    def __init__(self, store=None, is_relayed=False):
        """`store` has the servers' variables for a store other than a shared folder.

        If the farm is relayed, either Redis can fail over.
        """
        self._store, self._is_relayed = store, is_relayed

    def __enter__(self):
        with contextlib.ExitStack() as self._exits:  # undone here only if a step fails
            self._start()
            self._exits = self._exits.pop_all()
        return self

    def __exit__(self, *_):
        self._exits.close()

    def __getitem__(self, name):
        return self.parts[name]

    def url(self, server):
        return f"http://127.0.0.1:{self[server].port}"

    def get(self, server, path):
        return self._http.get(self.url(server) + path)

    def post(self, server, path, body):
        return self._http.post(self.url(server) + path, json=body)

    def redis(self, which):
        return redis.from_url(self._on_loopback("server")[f"CUKILN_REDIS_{which.upper()}_URL"])

    def database_url(self, database="cukiln"):
        return f"{self._on_loopback('server')['CUKILN_DATABASE_URL'].rpartition('/')[0]}/{database}"

    def sql(self, query, *parameters, database="cukiln"):
        with psycopg.connect(self.database_url(database), autocommit=True) as connection:
            cursor = connection.execute(query, parameters or None)
            return cursor.fetchall() if cursor.description else None

    def stored_file(self, key):
        """Gives the entry's file in the shared folder, once a server has written it."""
        wait_until(lambda: self.sql("SELECT 1 FROM stored_entries WHERE key = %s", key))
        return self._folder / "store/entries" / key[:2] / key

    def new_server(self, name, **changes):
        port = next(self._free_ports)
        here = {"CUKILN_HOST": "127.0.0.1", "CUKILN_PORT": str(port)}
        return self._add(name, "server", port, here | self._store | changes)

    def fail_over(self, which):
        """The old primary stays up as a replica, and then the address leads to the new one."""
        port, old = next(self._free_ports), self.redis(which)
        password = old.connection_pool.connection_kwargs["password"]
        following = ["--replicaof", "127.0.0.1", str(self[which].port), "--masterauth", password]
        self._await_start(new := self._valkey(which, port, following).start())
        with old:
            old.config_set("masterauth", password, "repl-diskless-sync-delay", 0)

            def has_stepped_down():
                # A try is given up if the replica is still loading, and it must then connect again.
                wait_until(lambda: old.info().get("slave0", {}).get("state") == "online")
                with contextlib.suppress(redis.ResponseError):
                    old.execute_command("FAILOVER")
                wait_until(lambda: old.info()["master_failover_state"] == "no-failover")
                return old.info()["role"] == "slave"

            wait_until(has_stepped_down)
        self._relays[which].upstream = "127.0.0.1", port
        self.parts[which] = new

    def sandboxed(self, name, service, port=None, **changes):
        """As Compose would start it: its user, no capabilities, and only its volumes writable."""
        described = self._services[service]
        assert described["read_only"] and described["cap_drop"] == ["ALL"]
        user, group = described["user"].split(":")
        box = ["bwrap", "--unshare-user", "--uid", user, "--gid", group, "--cap-drop", "ALL"]
        box += ["--ro-bind", "/", "/", "--dev", "/dev", "--die-with-parent"]
        box += [word for folder in described["tmpfs"] for word in ("--tmpfs", folder)]
        for image in {sys.prefix, ROOT, self._folder / "queue"}:  # any may be under /tmp
            box += ["--ro-bind", image, image]
        variables = {"TMPDIR": "/tmp", **changes}
        for volume in described.get("volumes", ()):
            folder = str(self._folder_of(volume["source"]))
            box += ["--bind", folder, folder]
            variables |= {
                k: folder for k, v in described["environment"].items() if v == volume["target"]
            }
        swaps = {"cukiln": [*box, "--chdir", "/", *CUKILN], "python": [sys.executable]}
        return self._add(name, service, port, variables, swaps)

    def revive(self):
        """What `restart: unless-stopped` does."""
        ended = [part.start() for part in self.parts.values() if not part.is_running]
        for part in ended:
            self._await_start(part)

    def _await_start(self, part):
        if part.name in WORKERS:  # on one host, either worker passes the other's health check
            wait_until(lambda: self._is_listed(part) or not part.is_running, _START_SECONDS)
        part.await_health()

    def _is_listed(self, worker):
        with self.redis("queue") as queue:
            names = queue.hkeys(WORKERS_HASH)
        return any(is_named(worker, name.decode()) for name in names)

    def _start(self):
        self._folder = Path(tempfile.mkdtemp(prefix="cukiln-farm-"))
        self._exits.callback(shutil.rmtree, self._folder, ignore_errors=True)
        self._folder.chmod(0o711)
        self._store = self._store or {"CUKILN_STORE_URL": str(self._folder / "store")}
        passwords = {name: secrets.token_hex(16) for name in PASSWORDS}
        described = compose_config(passwords)
        assert described.returncode == 0, described.stderr
        self._services = json.loads(described.stdout)["services"]
        self._free_ports = free_ports()
        self._ports = {name: next(self._free_ports) for name in ("cache", "queue", "postgres")}
        self._relays = {}
        for name in ("cache", "queue") if self._is_relayed else ():
            self._relays[name] = self._exits.enter_context(Relay(self._ports[name]))
        self.every_part = []
        stores = [self._valkey("cache"), self._valkey("queue"), self._postgres()]
        self.parts = {part.name: part for part in stores}
        self.revive()
        self.sql("CREATE DATABASE cukiln", database="postgres")

        known = {"CUKILN_DATA_DIR": str(with_known_compilers(self._folder_of("workers")))}
        self.parts |= {name: self._add(name, "worker", None, known).start() for name in WORKERS}
        self.parts |= {name: self.new_server(name) for name in SERVERS}
        made = self["server-1"].run(*CUKILN, "token", "create", "tests", "--role", "admin")
        assert made.returncode == 0, made.stderr
        self.token = made.stdout.strip()
        # No connection is kept, since its server may be killed.
        headers = {"Authorization": f"Bearer {self.token}", "Connection": "close"}
        self._http = httpx.Client(headers=headers, trust_env=False, timeout=30)
        self._exits.callback(self._http.close)
        self.secrets = [self.token, *passwords.values()]
        self.revive()
        for name in WORKERS:
            self._await_start(self[name])

    def _add(self, name, service, port=None, variables=None, swaps=None, flags=(), account=None):
        """`swaps` has the words that stand here for a word of the command or the health check."""
        described = self._services[service]
        swaps = {"cukiln": CUKILN, "python": [sys.executable]} if swaps is None else swaps
        kind, *check = described["healthcheck"]["test"]
        if kind == "CMD-SHELL":
            check = ["sh", "-c", " ".join(_swapped(check[0].split(), swaps))]
        else:
            check = _swapped(check, swaps)
        command = [*_swapped(described["command"], swaps), *flags]
        variables = self._on_loopback(service) | (variables or {})
        part = Part(name, command, variables, check, self._folder_of(name), port, account)
        self._exits.callback(part.stop)
        self.every_part.append(part)
        return part

    def _folder_of(self, name):
        (folder := self._folder / name).mkdir(exist_ok=True)
        return folder

    def _on_loopback(self, service):
        variables = dict(self._services[service]["environment"])
        for name, value in variables.items():
            for host, port in (("cache", 6379), ("queue", 6379), ("postgres", 5432)):
                relay = self._relays.get(host)
                here = relay.server_address[1] if relay else self._ports[host]
                value = value.replace(f"@{host}:{port}", f"@127.0.0.1:{here}")
            if name == "CUKILN_REDIS_QUEUE_URL":
                value = value.replace("redis:", "rediss:", 1)
                value += f"?ssl_ca_certs={self._folder / 'queue' / 'authority.pem'}"
            variables[name] = value
        return variables

    def _valkey(self, name, port=None, more_flags=()):
        port, folder = port or self._ports[name], self._folder_of(name)
        swaps = {"6379": [str(port)], "/data": [str(folder)]}
        flags = ["--bind", "127.0.0.1", *more_flags]
        if name == "queue":
            authority, ours = trustme.CA(), str(folder / "ours.pem")
            if not os.path.exists(ours):
                authority.cert_pem.write_to_path(folder / "authority.pem")
                authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(ours)
            flags += ["--tls-replication", "yes", "--tls-ca-cert-file", "authority.pem"]
            swaps["--port"] = ["--port", "0", "--tls-port"]
            swaps["valkey-cli"] = ["valkey-cli", "--tls", "--cacert", "authority.pem"]
            flags += ["--tls-cert-file", ours, "--tls-key-file", ours, "--tls-auth-clients", "no"]
        return self._add(name, name, port, swaps=swaps, flags=flags)

    def _postgres(self):
        """Also does the work of the image's entry point."""
        port, folder = self._ports["postgres"], self._folder_of("postgres")
        if _UNPRIVILEGED:
            shutil.chown(folder, _UNPRIVILEGED["user"])
        here = {"PGPORT": str(port), "PGDATA": str(folder / "data"), "LC_ALL": "C"}
        flags = ["-h", "127.0.0.1", "-k", ""]
        part = self._add("postgres", "postgres", port, here, {}, flags, _UNPRIVILEGED)
        made = part.run(
            "sh",
            "-c",
            'echo "$POSTGRES_PASSWORD" > password && initdb --username "$POSTGRES_USER"'
            " --pwfile password --auth scram-sha-256 --encoding UTF8 --no-sync",
        )
        assert made.returncode == 0, made.stderr
        return part


def _swapped(words, swaps):
    return [new for word in words for new in swaps.get(word, [word])]

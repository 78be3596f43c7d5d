"""Clients' leases on keys. They are in the queue's Redis, so that every server sees them.

A lease only keeps others from building the same entry. It guards nothing, so a fault of Redis
counts as no lease.
"""

import asyncio
import contextlib
import math
import secrets
import time
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakValueDictionary

import redis.exceptions
from redis.asyncio import Redis
from redis.exceptions import RedisError

from cukiln_core.limits import LEASE_SECONDS, RENEWAL_SECONDS
from cukiln_core.requests import Key

# How soon a waiter notices that a lease has lapsed, or has been ended on another server.
POLL_SECONDS = 0.05
# After a timeout Redis is left alone for this long, so that one request waits for it only once.
_PAUSE_SECONDS = 2.0
_MILLISECONDS = round(LEASE_SECONDS * 1000)
_IF_IT_MATCHES = "if redis.call('get', KEYS[1]) == ARGV[1] then return redis.call({}) end"
_RENEW = _IF_IT_MATCHES.format(f"'pexpire', KEYS[1], {_MILLISECONDS}")
_RELEASE = _IF_IT_MATCHES.format("'del', KEYS[1]")


def lease_name(key: Key) -> str:
    return f"cukiln:lease:{key}"


class Leases:
    def __init__(self, redis: Redis) -> None:
        self._redis = redis
        self._ends: WeakValueDictionary[Key, asyncio.Event] = WeakValueDictionary()
        self._has_waiters = asyncio.Event()
        self._timed_out_at = -math.inf

    async def take(self, key: Key) -> str | None:
        """Gives the new lease's id, or None if the key is leased. May raise RedisError."""
        # The id names its key, so that an upload can renew the lease before its request is read.
        lease = f"{key}-{secrets.token_hex(16)}"
        is_new = await self._run("SET", lease_name(key), lease, "NX", "PX", _MILLISECONDS)
        return lease if is_new else None

    async def is_held(self, key: Key) -> bool:
        with contextlib.suppress(RedisError):
            return bool(await self._run("EXISTS", lease_name(key)))
        return False

    async def renew(self, key: Key, lease: str) -> None:
        with contextlib.suppress(RedisError):
            await self._run("EVAL", _RENEW, 1, lease_name(key), lease)

    async def release(self, key: Key, lease: str) -> None:
        with contextlib.suppress(RedisError):
            if await self._run("EVAL", _RELEASE, 1, lease_name(key), lease):
                self._wake(key)

    async def end(self, key: Key) -> None:
        """Ends anyone's lease on a key that now has its entry."""
        with contextlib.suppress(RedisError):
            await self._run("DEL", lease_name(key))
        self._wake(key)

    async def wait_for_end(self, key: Key, seconds: float) -> bool:
        """Says whether the key was seen without a lease in that time."""
        ended = self._ends.setdefault(key, asyncio.Event())
        self._has_waiters.set()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await ended.wait()
        return ended.is_set()

    @contextlib.contextmanager
    def kept_alive(self, lease: str, is_holder_alive: Callable[[], bool]) -> Iterator[None]:
        """Renews the lease on its holder's behalf while the block runs."""

        async def keep_renewing() -> None:
            while lease and not is_over:
                await asyncio.sleep(RENEWAL_SECONDS)
                if is_holder_alive():
                    await self.renew(Key(lease.partition("-")[0]), lease)

        is_over = False  # redis-py can swallow a cancellation
        renewing = asyncio.create_task(keep_renewing())
        try:
            yield
        finally:
            is_over = True
            renewing.cancel()

    async def keep_watching(self) -> None:
        """Asks for all the awaited keys in one command, however many wait."""
        while await self._has_waiters.wait():
            await asyncio.sleep(POLL_SECONDS)
            if not (keys := [*self._ends]):
                self._has_waiters.clear()
                continue
            held: list[object] = [None] * len(keys)
            with contextlib.suppress(RedisError):
                held = await self._run("MGET", *map(lease_name, keys))
            for key, lease in zip(keys, held, strict=True):
                if not lease:
                    self._wake(key)

    async def _run(self, *command: str | int) -> Any:
        if time.monotonic() - self._timed_out_at < _PAUSE_SECONDS:
            raise RedisError("the queue's Redis has just timed out")
        try:
            return await self._redis.execute_command(*command)
        except redis.exceptions.TimeoutError:
            self._timed_out_at = time.monotonic()
            raise

    def _wake(self, key: Key) -> None:
        if ended := self._ends.pop(key, None):
            ended.set()

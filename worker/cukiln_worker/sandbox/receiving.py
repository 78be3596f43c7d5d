"""Waits for a process of the sandbox by the worker's own clock."""

import asyncio
import contextlib
import socket


async def receive(connection: socket.socket, seconds: int) -> bytes:
    """Empty if the other end has gone. Raises TimeoutError after `seconds` of silence."""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor := connection.fileno(), readable.set)
    try:
        # Second by second, so that a pause of the whole machine counts as one at most.
        for _ in range(seconds):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await readable.wait()
                return connection.recv(4096)
    except ConnectionError:
        return b""
    finally:
        loop.remove_reader(descriptor)
    raise TimeoutError

"""Reads a request's body within the limits on its size and time."""

import asyncio
import contextlib
import json
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar

from fastapi import HTTPException, Request
from pydantic import BaseModel
from starlette.requests import ClientDisconnect

from cukiln_compilers.compiler import Compiler
from cukiln_core import requests
from cukiln_core.limits import MAX_BYTES_ON_A_LOOP, MAX_REQUEST_BYTES, MAX_UPLOAD_BYTES, MIB
from cukiln_core.values import Json
from cukiln_server.api import upload_checks, validation
from cukiln_server.headers import BINARY
from cukiln_server.large_request import LargeRequest
from cukiln_store.shared_cache import Stored, decoded, is_slow_to_unpack

_Body = TypeVar("_Body", bound=BaseModel)
_BODY_SECONDS, _CHILD_SECONDS = 120, 60
_MAX_VALUES_ON_A_LOOP = 30_000
_children = asyncio.Semaphore(2)


async def read_body(http: Request, model: type[_Body]) -> _Body:
    if _is_heavy(body := await _receive_json(http)):
        await _ask_a_child(body, validation.__name__, _name_of(model))
    return validation.validated(model, body)


async def read_request(http: Request, compiler: Compiler[Any]) -> requests.Request:
    if not _is_heavy(body := await _receive_json(http)):
        return _parse_request(body, compiler)
    said = await _ask_a_child(
        body, validation.__name__, _name_of(compiler.request_model()), compiler.route
    )
    return _large_request(compiler, *said)[0]


async def receive_upload(http: Request, on_progress: Callable[[], None]) -> bytearray:
    return await _receive(http, BINARY, MAX_UPLOAD_BYTES, on_progress)


async def parse_upload(
    body: bytearray, compiler: Compiler[Any], writer: str
) -> tuple[requests.Request, Stored]:
    """Gives the request, and the entry as it is to be stored."""
    if (end := body.find(b"\n")) < 0:
        raise HTTPException(422, "the body must be a line of JSON, and then an entry")
    if end > MAX_REQUEST_BYTES:
        raise _too_large(MAX_REQUEST_BYTES)
    if _is_heavy(line := body[:end]):
        said = await _ask_a_child(body, upload_checks.__name__, compiler.route, writer)
        large, entry = _large_request(compiler, *said)
        return large, await decoded(entry, large.key)
    request, sent = _parse_request(line, compiler), bytes(memoryview(body)[end + 1 :])
    check = partial(upload_checks.stamped, request, requests.key_of(request), sent, writer)
    return request, await asyncio.to_thread(check) if is_slow_to_unpack(sent) else check()


def _parse_request(sent: bytearray, compiler: Compiler[Any]) -> requests.Request:
    kind: type[requests.Request] = compiler.request_type
    return kind.from_json(validation.validated(compiler.request_model(), sent).model_dump())


def _large_request(
    compiler: Compiler[Any], said: Json, rest: memoryview
) -> tuple[LargeRequest, bytes]:
    """Reads a child's answer. Also gives what follows the request."""
    middle, end = accumulate(said["sizes"])
    outline = compiler.request_type.from_json(said["outline"])
    forms = bytes(rest[:middle]), bytes(rest[middle:end])
    return LargeRequest(outline, said["kernel"], said["key"], *forms), bytes(rest[end:])


def _is_heavy(body: bytearray) -> bool:
    """Says whether a body is too large, or has too many values, to validate on the event loop.

    Each error in a bad one holds a copy of all its values.
    """
    return len(body) > MAX_BYTES_ON_A_LOOP or sum(map(body.count, b",[{")) > _MAX_VALUES_ON_A_LOOP


async def _receive_json(http: Request) -> bytearray:
    return await _receive(http, "application/json", MAX_REQUEST_BYTES, lambda: None)


async def _receive(
    http: Request, media_type: str, limit: int, on_progress: Callable[[], None]
) -> bytearray:
    # A page can post a form or plain text to any address, but our types only if we allow it.
    if http.headers.get("content-type", "").partition(";")[0].strip() != media_type:
        raise HTTPException(415, f"the Content-Type must be {media_type}")
    if int(http.headers.get("content-length", 0)) > limit:
        raise _too_large(limit)
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for piece in http.stream():
                body += piece
                if len(body) > limit:
                    raise _too_large(limit)
                on_progress()
    except ClientDisconnect:
        raise HTTPException(400, "the body was cut short") from None
    except TimeoutError:
        raise HTTPException(408, f"the body took over {_BODY_SECONDS} s to arrive") from None
    return body


def _too_large(limit: int) -> HTTPException:
    return HTTPException(413, f"the request is over the limit of {limit // MIB} MiB")


def _name_of(model: type[BaseModel]) -> str:
    return f"{model.__module__}:{model.__name__}"


async def _ask_a_child(body: bytearray, module: str, *arguments: str) -> tuple[Json, memoryview]:
    command = [sys.executable, "-P", "-m", module, *arguments]
    output = b""
    async with _children:
        with contextlib.suppress(subprocess.SubprocessError):  # it ran out of memory or time
            output = await asyncio.to_thread(
                subprocess.check_output,
                command,
                input=body,
                stderr=subprocess.DEVNULL,
                timeout=_CHILD_SECONDS,
            )
    if not output:
        raise HTTPException(422, "the body has too many values to be validated")
    said = json.loads(output[: (end := output.index(b"\n"))])
    if "problem" in said:
        raise HTTPException(422, said["problem"])
    return said, memoryview(output)[end + 1 :]


def documented(model: type[BaseModel]) -> dict[str, Any]:
    """Gives the OpenAPI text for a body that `read_body` reads."""
    schema = {"$ref": f"#/components/schemas/{model.__name__}"}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}

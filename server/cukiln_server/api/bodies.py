"""Reads a request's JSON body within the limits on its size and time."""

import asyncio
import contextlib
import json
import subprocess
import sys
from typing import Any, TypeVar

from fastapi import HTTPException, Request
from pydantic import BaseModel
from starlette.requests import ClientDisconnect

from cukiln_compilers.compiler import Compiler
from cukiln_core import requests
from cukiln_core.limits import MAX_BYTES_ON_A_LOOP, MAX_REQUEST_BYTES, MIB
from cukiln_core.values import Json
from cukiln_server.api import validation
from cukiln_server.large_request import LargeRequest

_Body = TypeVar("_Body", bound=BaseModel)
_TOO_LARGE = f"the request is over the limit of {MAX_REQUEST_BYTES // MIB} MiB"
_BODY_SECONDS, _CHILD_SECONDS = 120, 60
_MAX_VALUES_ON_A_LOOP = 30_000
_children = asyncio.Semaphore(2)


async def read_body(http: Request, model: type[_Body]) -> _Body:
    if _is_heavy(body := await _receive(http)):
        await _validate_in_a_child(body, model)
    return validation.validated(model, body)


async def read_request(http: Request, compiler: Compiler[Any]) -> requests.Request:
    kind: type[requests.Request] = compiler.request_type
    model = compiler.body()
    if not _is_heavy(body := await _receive(http)):
        return kind.from_json(validation.validated(model, body).model_dump())
    said, rest = await _validate_in_a_child(body, model, compiler.route)
    sent, compressed = bytes(rest[: said["size"]]), bytes(rest[said["size"] :])
    return LargeRequest(
        kind.from_json(said["outline"]), said["kernel"], said["key"], sent, compressed
    )


def _is_heavy(body: bytearray) -> bool:
    """Each error in a bad one holds a copy of all its values."""
    return len(body) > MAX_BYTES_ON_A_LOOP or sum(map(body.count, b",[{")) > _MAX_VALUES_ON_A_LOOP


async def _receive(http: Request) -> bytearray:
    # A page can post a form or plain text to any address, but JSON only with our leave.
    if http.headers.get("content-type", "").partition(";")[0].strip() != "application/json":
        raise HTTPException(415, "the Content-Type must be application/json")
    if int(http.headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
        raise HTTPException(413, _TOO_LARGE)
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for piece in http.stream():
                body += piece
                if len(body) > MAX_REQUEST_BYTES:
                    raise HTTPException(413, _TOO_LARGE)
    except ClientDisconnect:
        raise HTTPException(400, "the body was cut short") from None
    except TimeoutError:
        raise HTTPException(408, f"the body took over {_BODY_SECONDS} s to arrive") from None
    return body


async def _validate_in_a_child(
    body: bytearray, model: type[BaseModel], *route: str
) -> tuple[Json, memoryview]:
    command = [sys.executable, "-P", "-m", validation.__name__]
    command += [f"{model.__module__}:{model.__name__}", *route]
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
    """The OpenAPI text for a body that `read_body` reads."""
    schema = {"$ref": f"#/components/schemas/{model.__name__}"}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}

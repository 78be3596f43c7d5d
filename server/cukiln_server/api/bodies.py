"""Reads a request's JSON body within the size limit, and says in one line what is wrong with it."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from fastapi import HTTPException, Request
from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect

from cukiln_core.limits import MAX_REQUEST_BYTES, MAX_VALUE_DEPTH, MIB

_Body = TypeVar("_Body", bound=BaseModel)
_TOO_LARGE = f"the request is over the limit of {MAX_REQUEST_BYTES // MIB} MiB"
_MAX_PROBLEMS_NAMED = 5


async def read_body(request: Request, model: type[_Body]) -> _Body:
    # A page can post a form or plain text to any address, but JSON only with our leave.
    if request.headers.get("content-type", "").partition(";")[0].strip() != "application/json":
        raise HTTPException(415, "the Content-Type must be application/json")
    if int(request.headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
        raise HTTPException(413, _TOO_LARGE)
    body = bytearray()
    try:
        async for piece in request.stream():
            body += piece
            if len(body) > MAX_REQUEST_BYTES:
                raise HTTPException(413, _TOO_LARGE)
        return model.model_validate_json(body)
    except ClientDisconnect:
        raise HTTPException(400, "the body was cut short") from None
    except ValidationError as error:
        raise HTTPException(422, describe_problems(error.errors())) from None


def describe_problems(problems: Sequence[Mapping[str, Any]]) -> str:
    return "; ".join(_describe(problem) for problem in problems[:_MAX_PROBLEMS_NAMED])


def documented(model: type[BaseModel]) -> dict[str, Any]:
    """The OpenAPI text for a body that `read_body` reads."""
    schema = {"$ref": f"#/components/schemas/{model.__name__}"}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def _describe(problem: Mapping[str, Any]) -> str:
    if "recursion limit" in problem["msg"]:
        return f"values may be nested at most {MAX_VALUE_DEPTH} deep"
    place = ".".join(str(step)[:64] for step in problem["loc"]) or "body"
    return f"{place}: {problem['msg'].removeprefix('Value error, ')}"

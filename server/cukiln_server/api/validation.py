"""Validates a body. As a program, `MODEL [ROUTE]`, it does so for a large one on standard input.

A thread would not do, since parsing holds the interpreter. The program writes a line of JSON. For a
valid request of a ROUTE, that is followed by its canonical JSON, and the same compressed.
"""

import os
import pkgutil
import resource
import sys
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from cukiln_compilers.all_compilers import REQUEST_CLASSES
from cukiln_core.errors import ConfigurationError
from cukiln_core.limits import MAX_VALUE_DEPTH, MIB
from cukiln_core.replies import frame
from cukiln_core.requests import Request, key_of
from cukiln_core.values import Json, canonical_json

_Body = TypeVar("_Body", bound=BaseModel)
_MAX_PROBLEMS_NAMED, _MAX_PROBLEMS_READ = 5, 1000
_MAX_MEMORY = 1024 * MIB
_OUTLINE_CHARACTERS, _OUTLINE_MEMBERS, _OUTLINE_DEPTH = 1024, 16, 3


def validated(model: type[_Body], body: bytes | bytearray) -> _Body:
    """Parses a body. Raises ConfigurationError, with one line."""
    try:
        return model.model_validate_json(body)
    except ValidationError as error:
        if (count := error.error_count()) > _MAX_PROBLEMS_READ:
            raise ConfigurationError(f"body: {count:,} members are unknown or wrong") from None
        raise ConfigurationError(describe_problems(error.errors(include_input=False))) from None


def describe_problems(problems: Sequence[Mapping[str, Any]]) -> str:
    return "; ".join(_describe(problem) for problem in problems[:_MAX_PROBLEMS_NAMED])


def _describe(problem: Mapping[str, Any]) -> str:
    if "recursion limit" in problem["msg"]:
        return f"values may be nested at most {MAX_VALUE_DEPTH} deep"
    place = ".".join(str(step)[:64] for step in problem["loc"]) or "body"
    return f"{place}: {problem['msg'].removeprefix('Value error, ')}"


def _outline(value: Json, depth: int = 0) -> Json:
    if isinstance(value, str):
        return value[:_OUTLINE_CHARACTERS]
    if isinstance(value, list | tuple | dict) and depth == _OUTLINE_DEPTH:
        return None
    if isinstance(value, dict):
        members = [*value.items()][:_OUTLINE_MEMBERS]
        return {name[:_OUTLINE_CHARACTERS]: _outline(each, depth + 1) for name, each in members}
    return [_outline(x, depth + 1) for x in value[:1]] if isinstance(value, list | tuple) else value


def described(request: Request, members: Json, more: bytes = b"") -> bytes:
    """Gives a child's answer for a valid request, with `more` at its end."""
    sent = canonical_json(request.to_json())
    compressed = zlib.compress(sent)
    outline = {name: _outline(member, 1) for name, member in members.items()}
    about = {"outline": outline, "kernel": request.kernel, "key": key_of(request)}
    return frame(about | {"sizes": [len(sent), len(compressed)]}, sent + compressed + more)


def answer_as_a_child(answer: Callable[..., bytes], *arguments: object) -> None:
    os.nice(5)  # hits come first, but on a busy machine the client must not give up
    resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY, _MAX_MEMORY))
    try:
        sys.stdout.buffer.write(answer(*arguments))
    except ConfigurationError as error:
        sys.stdout.buffer.write(frame({"problem": str(error)}))


def _answer(model: str, route: str = "") -> bytes:
    members = validated(pkgutil.resolve_name(model), sys.stdin.buffer.read()).model_dump()
    return described(REQUEST_CLASSES[route].from_json(members), members) if route else frame({})


if __name__ == "__main__":
    answer_as_a_child(_answer, *sys.argv[1:])

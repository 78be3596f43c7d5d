"""All that users may rely on, one fact a line. `python -m tests.frozen.surface` prints it."""

import argparse
import ast
import inspect
import re
from importlib.metadata import entry_points, metadata
from pathlib import Path

import cukiln
from cukiln._cli.main import build_parser
from cukiln_compilers.all_compilers import REASONS
from cukiln_compilers.checks.report import AxisCheck
from cukiln_core.replies import OUTCOMES

ROOT = Path(__file__).parents[2]


def lines():
    facts = [*_names(), *_commands(build_parser(), "cukiln"), *_variables(), *_install()]
    facts += [f"outcome {outcome}" for outcome in OUTCOMES]
    facts += [f"reason {reason}" for reason in REASONS]
    facts += [f"python CheckReport.axes[].{name}" for name in AxisCheck._fields]
    return sorted(set(facts))


def _names():
    for name in cukiln.__all__:
        exported = getattr(cukiln, name)
        if inspect.isfunction(exported):
            yield f"python {name}{_parameters(exported)}"
            continue
        yield f"python {name}"
        if not inspect.isclass(exported):
            continue
        if issubclass(exported, Exception):
            yield from (f"python {name} is {base.__name__}" for base in exported.__bases__)
        members = dict.fromkeys(exported.__annotations__) | vars(exported)
        for member, content in members.items():
            if not member.startswith("_") or member in ("__init__", "__enter__"):
                called = _parameters(content) if inspect.isfunction(content) else ""
                yield f"python {name}.{member}{called}"


def _parameters(function):
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return inspect.Signature(bare)


def _commands(parser, words):
    yield f"command {words}"
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield from _commands(inner, f"{words} {name}")
            continue
        for spelling in action.option_strings or [action.dest.upper()]:
            yield f"command {words} {spelling}"
            yield from (f"command {words} {spelling} {choice}" for choice in action.choices or ())
        yield from (f"variable {name}" for name in re.findall(r"\$(CUKILN_\w+)", action.help))


def _variables():
    for folder in ("client", "compilers", "core", "server", "worker"):
        for path in (ROOT / folder).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_bytes())):
                text = str(getattr(node, "value", "")) if isinstance(node, ast.Constant) else ""
                if re.fullmatch("(CUKILN|CUTILE)_[A-Z_]+", text):
                    yield f"variable {text}"


def _install():
    scripts = entry_points(group="console_scripts")
    yield from (f"program {each.name}" for each in scripts if each.dist.name == "cukiln")
    yield from (f"extra {extra}" for extra in metadata("cukiln").get_all("Provides-Extra"))


def contract_of(spec):
    """An OpenAPI spec without its prose, its release number, and the routes tagged private."""
    paths = {
        path: methods
        for path, methods in spec["paths"].items()
        if not any("private" in operation.get("tags", ()) for operation in methods.values())
    }
    return _without_prose(
        {"paths": paths, **{part: spec[part] for part in ("components", "security")}}
    )


def _without_prose(value):
    if isinstance(value, list):
        return [_without_prose(item) for item in value]
    if not isinstance(value, dict):
        return value
    prose = ("description", "operationId", "summary", "title")
    return {
        name: _without_prose(member)
        for name, member in value.items()
        if not (name in prose and isinstance(member, str))
    }


if __name__ == "__main__":
    print("\n".join(lines()))

"""Our quick readings of a def, held to those of Python and of cuda-tile."""

import ast
import inspect
import sysconfig
import tokenize
from pathlib import Path

import pytest
from cuda.tile._passes.ast_util import compute_lexical_scopes

import examples
from cukiln_compilers.cutile.adapter.definitions import (
    Uses,
    lines_of_definition,
    parse_definition,
)

LIBRARY = Path(sysconfig.get_path("stdlib"))
FILES = [
    *Path(examples.__file__).parent.glob("*.py"),
    *(LIBRARY / f"{name}.py" for name in ("argparse", "dataclasses", "functools", "statistics")),
]
# The frontend refuses these, so a name that they bind may count as free.
REFUSED = (ast.Import, ast.ImportFrom, ast.Try, ast.Match, ast.ClassDef, ast.NamedExpr)
AWKWARD = {
    "string at the margin": 'def f():\n    return """\ndef g(): pass\n# """\nx = 1\n',
    "last line looks like a comment": 'def f():\n    a = 1\n    return """\n    # """\nx = 1\n',
    "continuation at the margin": "def f():\n    return 1 + \\\n2\nx = 1\n",
    "bracket at the margin": "def f():\n    return [1,\n2,\n]\nx = 1\n",
    "comment at the margin": "def f():\n    a = 1\n# no end\n    return a\nx = 1\n",
    "long decorator": '@d(\n"""\ndef g():\n    pass\n""")\ndef f():\n    pass\nx = 1\n',
    "one line": "def f(): return 1\ndef g(): return 2\n",
    "tabs": "\tdef f():\n\t\treturn 1\n\tx = 1\n",
    "dedent to other margin": "        def f():\n            return 1\n    x = 1\n",
    "form feed": "def f():\n    a = 1\n\f\n    return a\n\fx = 1\n",
    "no last newline": "def f():\n    return 1",
}
SCOPING = [
    "def f(a, /, b=x, *c, d, **e): return a, b, c, d, e, g",
    "def f(): return [i for i in i], j, [j for k in y for j in k if z]",
    "def f(a):\n def g(b=b, *, c=a): return a, b, d\n return g",
    "def f(a):\n def g():\n  global a\n  return a",
    "def f():\n nonlocal a\n a = a + 1",
    "def f(): return [lambda: (i, j) for i in y], {k: v for k in y}",
    "def f():\n a += 1\n b: T = 1\n del c\n return a, b, c",
]


def definitions(path):
    with tokenize.open(path) as file:
        lines = file.readlines()
    for node in ast.walk(ast.parse("".join(lines))):
        if isinstance(node, ast.FunctionDef):
            yield lines, min(part.lineno for part in (node, *node.decorator_list)) - 1, node


def tree_of(text):
    return ast.dump(parse_definition(text), include_attributes=True)


def stock_free_names(definition):
    scopes = [scope.function_info for scope in compute_lexical_scopes(definition).values()]
    return scopes[0].unresolved_free_names.union(*(scope.explicit_globals for scope in scopes))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_real_definitions_are_read_as_cuda_tile_reads_them(path):
    for lines, start, node in definitions(path):
        stock = "".join(inspect.getblock(lines[start:]))
        assert tree_of("".join(lines_of_definition(lines, start))) == tree_of(stock)
        if not any(isinstance(inner, REFUSED) for inner in ast.walk(node)):
            assert Uses(node).free_names == stock_free_names(node), node.name


@pytest.mark.parametrize("source", AWKWARD.values(), ids=AWKWARD)
def test_a_definition_ends_where_the_tokenizer_ends_it(source):
    lines = [line + "\n" for line in source.removesuffix("\n").split("\n")]
    assert tree_of("".join(lines_of_definition(lines, 0))) == tree_of(
        "".join(inspect.getblock(lines))
    )


@pytest.mark.parametrize("source", SCOPING)
def test_scopes_are_those_of_cuda_tile(source):
    [definition] = ast.parse(source).body
    assert Uses(definition).free_names == stock_free_names(definition)

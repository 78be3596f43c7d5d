"""Traces `requires` once with symbolic parameters, so that it can travel as data."""

import inspect
from collections.abc import Callable, Collection
from typing import Any, NoReturn

from cukiln_compilers.checks.terms import CONSTANT, EXTENT, SCALAR, Term, apply, constant
from cukiln_core.errors import ConfigurationError

_MAX_PRECONDITION = 30


def trace(requires: Callable[..., Any], parameters: Collection[str]) -> tuple[Term, ...]:
    names = inspect.signature(requires).parameters
    if unknown := [name for name in names if name not in parameters]:
        raise ConfigurationError(
            f"`requires` takes {unknown[0]!r}, but the kernel's parameters are "
            f"{', '.join(parameters)}"
        )
    returned = requires(**{name: _Symbol(Term(SCALAR, "i64", value=name)) for name in names})
    conditions = returned if isinstance(returned, list | tuple) else [returned]
    for condition in conditions:
        if not (isinstance(condition, _Symbol) and condition.term.type == "u1"):
            raise ConfigurationError(
                f"`requires` must return comparisons of shapes and integers, not {condition!r}"
            )
        if condition.term.size > _MAX_PRECONDITION:
            raise ConfigurationError(
                f"a precondition may have {_MAX_PRECONDITION} operands and operators at most"
            )
    return tuple(condition.term for condition in conditions)


def _operator(op: str, reflected: bool = False) -> Callable[["_Symbol", object], Any]:
    def method(self: "_Symbol", other: object) -> "_Symbol":
        terms = [_number(self), _number(other)]
        left, right = reversed(terms) if reflected else terms
        if op in ("floordiv", "mod") and right.op == CONSTANT and right.value == 0:
            raise ConfigurationError("`requires` divides by zero")
        return _Symbol(apply(op, left, right))

    return method


def _number(operand: object) -> Term:
    if isinstance(operand, _Symbol) and operand.term.type == "i64":
        return operand.term
    if isinstance(operand, int) and abs(operand) < 2**63:
        return constant(operand)
    raise ConfigurationError(f"`requires` computes with 64-bit integers only, not {operand!r}")


class _Symbol:
    def __init__(self, term: Term) -> None:
        self.term = term

    def __repr__(self) -> str:
        return repr(self.term)

    @property
    def shape(self) -> "_Shape":
        return _Shape(self.term.value)

    def __getattr__(self, name: str) -> NoReturn:
        raise ConfigurationError(f"`requires` can read only `.shape[axis]`, not {self!r}.{name}")

    def __bool__(self) -> NoReturn:
        raise ConfigurationError(
            "`requires` cannot use `and`, `or`, `not`, `if` or a chain of comparisons: "
            "return a list, with one comparison in each item"
        )

    def __neg__(self) -> "_Symbol":
        return _Symbol(apply("sub", constant(0), _number(self)))

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", reflected=True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", reflected=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", reflected=True)
    __le__, __ge__ = _operator("le"), _operator("le", reflected=True)
    __eq__, __ne__ = _operator("eq"), _operator("ne")


class _Shape:
    def __init__(self, array: str) -> None:
        self._array = array

    def __getitem__(self, axis: object) -> _Symbol:
        if type(axis) is not int:
            self._refuse()
        return _Symbol(Term(EXTENT, "i64", value=(self._array, axis)))

    def _refuse(self, *_: object) -> NoReturn:
        raise ConfigurationError(
            f"`requires` does not know ranks: compare one axis at a time, as {self._array}.shape[0]"
        )

    __iter__ = __len__ = __eq__ = __ne__ = _refuse

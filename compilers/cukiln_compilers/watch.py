"""Spares a scan of a framework's modules for as long as nothing that it looked at has changed."""

from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import chain
from operator import attrgetter, is_
from types import FunctionType
from typing import Any, Generic, TypeVar

_Found = TypeVar("_Found")
_Getter = Callable[[Any], tuple[Any, ...]]
_PARTS_OF_A_FUNCTION = attrgetter("__code__", "__defaults__", "__kwdefaults__")


class Watch:
    """The live namespaces and functions that a scan has read."""

    def __init__(self) -> None:
        self._views: list[Iterable[Any]] = []
        self._members: list[Any] = []
        self._attributes: dict[_Getter, tuple[list[Any], list[Any]]] = {}  # owners, and values

    def members(self, namespace: Mapping[Any, Any]) -> dict[Any, Any]:
        """Gives a copy, and watches the original."""
        copy = dict(namespace)
        self._views += (namespace.keys(), namespace.values())
        self._members += (*copy, *copy.values())
        return copy

    def items(self, items: Collection[Any]) -> list[Any]:
        copy = [*items]
        self._views.append(items)
        self._members += copy
        return copy

    def function(self, function: FunctionType) -> None:
        self.attributes(function, _PARTS_OF_A_FUNCTION)

    def attributes(self, owner: object, get: _Getter) -> tuple[Any, ...]:
        owners, values = self._attributes.setdefault(get, ([], []))
        owners.append(owner)
        values += (found := get(owner))
        return found

    def is_unchanged(self) -> bool:
        # By identity, since a framework's values give `==` another meaning.
        members = [*chain.from_iterable(self._views)]
        return (
            len(members) == len(self._members)
            and all(map(is_, members, self._members))
            and all(
                all(map(is_, chain.from_iterable(map(get, owners)), values))
                for get, (owners, values) in self._attributes.items()
            )
        )


class Rescanned(Generic[_Found]):
    """Gives what a scan finds when it is called, and scans again only after a change."""

    def __init__(self, scan: Callable[[Watch], _Found]) -> None:
        self._scan = scan
        self._latest: tuple[Watch, _Found] | None = None

    def __call__(self) -> _Found:
        if not ((latest := self._latest) and latest[0].is_unchanged()):
            watch = Watch()
            self._latest = latest = watch, self._scan(watch)
        return latest[1]

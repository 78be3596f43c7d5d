"""A base for public values."""

from typing import NoReturn


class Frozen:
    """Acts as a frozen dataclass. Importing `dataclasses` would add a fifth to a drop-in's hit."""

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(frozenset(vars(self).items()))

    def __repr__(self) -> str:
        members = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({members})"

    def __delattr__(self, name: str, *_: object) -> NoReturn:
        raise AttributeError(f"cannot change {name}: a {type(self).__name__} is frozen")

    __setattr__ = __delattr__

"""The codegen mode. It is one value, so device debug above level 0 cannot be written down."""

from typing import Literal, NoReturn

from cukiln_core.errors import ConfigurationError

DebugInfo = Literal["none", "line", "full"]
DEBUG_INFOS: tuple[DebugInfo, ...] = ("none", "line", "full")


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


class Debug(Frozen):
    """The mode with no optimization, and with full information for a device debugger."""


class Optimized(Frozen):
    """The mode that optimizes at `level`, from 0 to 3, with or without line tables."""

    __match_args__ = ("level", "lineinfo")
    level: int
    lineinfo: bool

    def __init__(self, level: int, lineinfo: bool) -> None:
        if type(level) is not int or not 0 <= level <= 3:
            raise ConfigurationError(f"the optimization level must be 0 to 3, not {level!r}")
        if type(lineinfo) is not bool:
            raise ConfigurationError(f"lineinfo must be True or False, not {lineinfo!r}")
        vars(self).update(level=level, lineinfo=lineinfo)


CodegenMode = Debug | Optimized


def with_opt_level(mode: CodegenMode, level: int) -> CodegenMode:
    return Optimized(level, isinstance(mode, Optimized) and mode.lineinfo)


def with_debug_info(mode: CodegenMode, info: str) -> CodegenMode:
    if info not in DEBUG_INFOS:
        raise ConfigurationError(f"debug info must be 'none', 'line' or 'full', not {info!r}")
    if info == "full":
        return Debug()
    return Optimized(mode.level if isinstance(mode, Optimized) else 3, info == "line")


def debug_info_of(mode: CodegenMode) -> DebugInfo:
    if isinstance(mode, Debug):
        return "full"
    return "line" if mode.lineinfo else "none"


def mode_name(mode: CodegenMode) -> str:
    """Gives the spelling in JSON, keys, entry headers and SQL."""
    if isinstance(mode, Debug):
        return "debug"
    return f"O{mode.level}+line" if mode.lineinfo else f"O{mode.level}"


_ALL: list[CodegenMode] = [Optimized(level, line) for level in range(4) for line in (False, True)]
MODES = {mode_name(mode): mode for mode in [*_ALL, Debug()]}

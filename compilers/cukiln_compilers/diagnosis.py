"""What `cukiln doctor` asks of each compiler, and what it gets back."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from cukiln_compilers.packages import packages_of, wheel_tags_of
from cukiln_compilers.toolkit import Toolkit
from cukiln_core.jobs import Install
from cukiln_core.toolchains import Toolchain


class Diagnosis(NamedTuple):
    topic: str
    seen: str
    fix: str = ""  # empty when all is well
    is_a_note: bool = False  # if so, only some programs need the fix, and the doctor passes


class InstallForecast(NamedTuple):
    """What the workers would do if a program asked them for a compiler that they lack."""

    state: str  # that of a dry run of `/v1/installs`, or "off" if they would not be asked
    detail: str
    packages: dict[str, str] | None  # None unless it came from published wheels
    wheel_tags: list[str]

    @property
    def is_coming(self) -> bool:
        return self.state == "possible"

    @property
    def has_failed(self) -> bool:
        return self.state == "failed"

    @property
    def obstacle(self) -> str:
        words = {"failed": ", and installing it failed: ", "unsuitable": ", and "}
        return words[self.state] + self.detail if self.state in words else ""


class Farm(NamedTuple):
    """What the server offers, and what this machine's settings ask of it."""

    offered: list[Toolchain]
    try_install: Callable[[Install], tuple[str, str]]  # starts none, and gives its state and detail
    stages_from_server: Collection[str]
    is_named: bool  # whether CUKILN_FRONTENDS asks for this framework by name
    uploads: bool  # whether this client shares what it compiles itself

    def install_forecast(
        self, stage: str, toolkit: Toolkit, allowed: Sequence[str]
    ) -> InstallForecast:
        packages, tags = packages_of(toolkit, allowed), wheel_tags_of(toolkit, allowed)
        if not packages:
            return InstallForecast("off", "", packages, tags)
        state, detail = self.try_install(Install(stage, toolkit.identity(), packages, tags))
        return InstallForecast(state, detail, packages, tags)

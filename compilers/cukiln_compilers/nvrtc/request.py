"""A request to compile CUDA C++."""

import re
from typing import NamedTuple, Self

from cukiln_core.mode import debug_info_of
from cukiln_core.requests import Assembly, flat_json
from cukiln_core.values import Json

STANDARD_PATTERN = r"^c\+\+[0-9]{2}$"


class NvrtcRequest(NamedTuple):
    """Its assembly names NVRTC with the toolkit's headers; its target may be empty."""

    assembly: Assembly
    source: str
    std: str | None
    extra: list[str]
    headers: dict[str, str]  # by the name that includes them
    name_expressions: list[str]
    include_folders: list[str]  # in the order of search; they and `files` are one relative tree
    files: dict[str, str]  # one character for each byte
    nonce: str  # set when the output depends on the clock, so that no other request can match

    @property
    def route(self) -> str:
        return "nvrtc"

    @property
    def kernel(self) -> str:
        named = re.search(r"__global__\s+void\s+(\w+)", self.source[:100_000])
        return named[1][:200] if named else ""

    @property
    def flags(self) -> list[str]:
        settings = {"--gpu-architecture": self.assembly.target, "--std": self.std}
        for_mode = {"none": [], "line": ["--generate-line-info"], "full": ["--device-debug"]}
        flags = [f"{flag}={value}" for flag, value in settings.items() if value]
        return flags + for_mode[debug_info_of(self.assembly.mode)] + self.extra

    def to_json(self) -> Json:
        return flat_json(self._asdict())

    @classmethod
    def from_json(cls, sent: Json) -> Self:
        return cls(Assembly.from_json(sent), *(sent[name] for name in cls._fields[1:]))

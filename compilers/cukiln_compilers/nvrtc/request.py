"""A request to compile CUDA C++."""

import re
from typing import NamedTuple, Self

from cukiln_core.mode import debug_info_of
from cukiln_core.requests import Assembly, flat_json, from_flat_json
from cukiln_core.values import Json

STANDARD_PATTERN = r"^c\+\+[0-9]{2}$"
_MAX_SEARCHED, _MAX_NAMES = 100_000, 20
_COMMENT = re.compile(r"//[^\n]*|/\*.*?(?:\*/|\Z)", re.S)
# Such as __launch_bounds__(N * (M + 1)).
_ATTRIBUTE = re.compile(r"\b__\w+__\s*\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)")


class NvrtcRequest(NamedTuple):
    """A request whose assembly names NVRTC with the toolkit's headers. Its target may be empty."""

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
        return next(iter(self.kernels), "")

    @property
    def kernels(self) -> list[str]:
        code = _COMMENT.sub(" ", self.source[:_MAX_SEARCHED])
        heads = code.split("__global__", 5 * _MAX_NAMES)[1:]
        declarations = (_ATTRIBUTE.sub(" ", each[:1000]) for each in heads)
        names = (re.match(r"[\w\s]*?\b(\w{1,200})\s*[(<]", each) for each in declarations)
        return [*dict.fromkeys(name[1] for name in names if name)][:_MAX_NAMES]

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
        return from_flat_json(cls, sent)

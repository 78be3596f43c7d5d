"""NVRTC's options, and the rule that none of them may contradict the mode."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from cukiln_compilers.nvrtc.request import STANDARD_PATTERN
from cukiln_core.errors import ConfigurationError
from cukiln_core.mode import CodegenMode, Debug, Optimized
from cukiln_core.requests import REAL_OR_VIRTUAL_TARGET_PATTERN

_DEBUG_FLAG = re.compile("-G|--device-debug")
_LINE_FLAG = re.compile("-lineinfo|--generate-line-info")
_OPTIMIZING_FLAG = re.compile("--?dopt.*")
_LOWER_LEVEL_FLAG = re.compile(r"--?(Ofast-compile|Ofc)(?!=0$).*|.*(-O|--opt-level[= ])[0-2]\b.*")
_PTXAS_FLAG = re.compile("(-Xptxas|--ptxas-options)[= ]?")
_OTHER_OUTPUT_FLAG = re.compile("-dlto|--dlink-time-opt|--?optix-ir|--?tile-only")
_SAME_SETTING = {"arch": re.compile("(-arch|--gpu-architecture).*"), "std": re.compile("--?std.*")}


@dataclass(frozen=True)
class NvrtcOptions:
    """NVRTC's own options.

    Each is passed only when set: `--gpu-architecture=`, `--std=`, and `extra` as given.
    """

    arch: str | None = None
    std: str | None = None
    extra: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name, pattern, example in (
            ("arch", REAL_OR_VIRTUAL_TARGET_PATTERN, "'sm_90' or 'compute_90'"),
            ("std", STANDARD_PATTERN, "'c++17'"),
        ):
            if (given := getattr(self, name)) is not None and not re.match(pattern, str(given)):
                raise ConfigurationError(f"{name} must look like {example}, not {given!r}")
        if isinstance(self.extra, str) or not all(isinstance(flag, str) for flag in self.extra):
            raise ConfigurationError(f"extra must be a list of flags, not {self.extra!r}")
        object.__setattr__(self, "extra", tuple(self.extra))
        for flag in map(str.strip, self.extra):
            if _OTHER_OUTPUT_FLAG.fullmatch(flag):
                raise ConfigurationError(f"{flag} asks for output other than PTX or a cubin")
            for name, same in _SAME_SETTING.items():
                if getattr(self, name) and same.fullmatch(flag):
                    raise ConfigurationError(f"{flag} in extra sets what {name} already sets")


def check_mode(mode: CodegenMode, memcheck: bool, extra: Sequence[str]) -> None:
    if isinstance(mode, Optimized) and mode.level != 3:
        raise ConfigurationError(f"NVRTC has no optimization levels, so it cannot honour {mode}")
    if memcheck:
        raise ConfigurationError("NVRTC cannot instrument code for memcheck")
    is_for_ptxas = False
    for given in extra:
        flag = _PTXAS_FLAG.sub("", given.strip())
        is_for_ptxas |= flag != given.strip()
        is_level = is_for_ptxas or flag.startswith(("-Ofc", "--Ofast"))
        if isinstance(mode, Debug):
            is_wrong = _OPTIMIZING_FLAG.fullmatch(flag) or (is_level and re.search("-O[1-3]", flag))
        else:
            is_wrong = (
                _DEBUG_FLAG.fullmatch(flag)
                or (None if mode.lineinfo else _LINE_FLAG.fullmatch(flag))
                or (is_level and _LOWER_LEVEL_FLAG.fullmatch(flag))
            )
        if is_wrong:
            raise ConfigurationError(
                f"{given} contradicts the mode, {mode}; set the mode with cukiln.CompileOptions"
            )
        is_for_ptxas = not flag  # a bare -Xptxas gives its value in the next flag

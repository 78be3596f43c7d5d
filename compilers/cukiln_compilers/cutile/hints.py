"""Optimization hints for a kernel's entry, on one architecture."""

from dataclasses import dataclass

from cukiln_core.errors import ConfigurationError

_ALLOWED = {
    "num_cta_in_cga": ((1, 2, 4, 8, 16), "a power of two from 1 to 16"),
    "occupancy": (tuple(range(1, 33)), "from 1 to 32"),
    "num_worker_warps": ((1, 2, 4, 8, 16, 32), "a power of two from 1 to 32"),
}


@dataclass(frozen=True, kw_only=True)
class SMHints:
    """A hint left as None keeps the kernel's own. `num_cta_in_cga` is cuda-tile's `num_ctas`."""

    num_cta_in_cga: int | None = None
    occupancy: int | None = None
    num_worker_warps: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            allowed, in_words = _ALLOWED[name]
            if value is not None and (type(value) is not int or value not in allowed):
                raise ConfigurationError(f"{name} must be {in_words}, not {value!r}")

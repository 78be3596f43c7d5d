"""One measured row, and whether it meets its target."""

import statistics
from collections.abc import Sequence
from typing import Literal, NamedTuple

Unit = Literal["s", "ms", "µs", "MB", "/s"]
_SCALES: dict[Unit, float] = {"s": 1, "ms": 1e3, "µs": 1e6, "MB": 1e-6, "/s": 1}

HEAD = "| Work | cuKiln | Peer | Result | Target |\n|---|---|---|---|---|"


class Target(NamedTuple):
    """`less` is the peer over ours, `times` ours over the peer, and `more` ours less the peer."""

    form: Literal["less", "times", "more", "alone"]
    least: float | None = None
    most: float | None = None


class Figure(NamedTuple):
    work: str
    unit: Unit
    target: Target
    ours: Sequence[float]  # in seconds, bytes or hits a second
    peer: Sequence[float] = ()

    @property
    def result(self) -> float:
        ours, scale = statistics.median(self.ours), _SCALES[self.unit]
        if self.target.form == "alone":
            return ours * scale
        peer = statistics.median(self.peer)
        forms = {"less": peer / ours, "times": round(ours / peer, 2), "more": (ours - peer) * scale}
        return forms[self.target.form]

    @property
    def is_met(self) -> bool:
        _, least, most = self.target
        return (least is None or self.result >= least) and (most is None or self.result <= most)

    def row(self) -> str:
        _, least, most = self.target
        bounds = (("≥", least), ("≤", most))
        target = " and ".join(f"{sign} {self._worded(b)}" for sign, b in bounds if b is not None)
        result = self._worded(self.result) + ("" if self.is_met else ", **missed**")
        cells = self.work, self._spread(self.ours), self._spread(self.peer), result, target
        return f"| {' | '.join(cells)} |"

    def _worded(self, number: float) -> str:
        suffixes = {"less": "x less", "times": "x", "more": f" {self.unit} more"}
        return _short(number) + suffixes.get(self.target.form, f" {self.unit}")

    def _spread(self, samples: Sequence[float]) -> str:
        if not samples:
            return ""
        scaled = [sample * _SCALES[self.unit] for sample in samples]
        spread = f" ({_short(min(scaled))} to {_short(max(scaled))})" if len(scaled) > 1 else ""
        return f"{_short(statistics.median(scaled))} {self.unit}{spread}"


def _short(number: float) -> str:
    return f"{float(f'{number:.3g}'):,g}"

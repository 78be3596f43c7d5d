"""What became of the compiles of one `cukiln run`, as text, JSON and Markdown."""

import contextlib
import json
from collections import Counter
from collections.abc import Sequence
from urllib.parse import urlencode

from cukiln._cli.arguments import api_at
from cukiln._cli.tables import OUTCOME_LABELS, churn_lines, printable
from cukiln_core.errors import Error
from cukiln_core.reasons import LEFT_TO_TRITON
from cukiln_core.replies import hit_rate
from cukiln_core.values import Json

_MAX_EXPLAINED = 100
_ASK_SECONDS = 2.0
_SWEEP_LINES = {
    "shared": "{} took a shared result, which saved {} of timing",
    "recorded": "{} measured and recorded, in {} of timing",
    "not_recorded": "{} could not be recorded, after {} of timing; CUKILN_LOG_LEVEL=debug says why",
    "off": "{} spent {} on timing, which --share-tuning would save on later runs",
}


class Summary:
    def __init__(self, compiles: list[list[str]], sweeps: Sequence[Json] = ()) -> None:
        """Each compile is its outcome, any reason for leaving the fast path, and its key.

        Each sweep is its outcome, and the seconds that timing its configs took, here or elsewhere.
        """
        self._tuning = {
            outcome: {"sweeps": len(seconds), "seconds": round(sum(seconds), 3)}
            for outcome in _SWEEP_LINES
            if (seconds := [taken for its_outcome, taken in sweeps if its_outcome == outcome])
        }
        seen = Counter(outcome for outcome, _, _ in compiles)
        self._kernels = len(compiles)
        self._outcomes = {outcome: seen[outcome] for outcome in OUTCOME_LABELS}
        self._reasons = dict(Counter(reason for _, reason, _ in compiles if reason).most_common())
        # A program that happens to use Triton too must not fail `--min-hit-rate` for it.
        left_out = sum(reason in LEFT_TO_TRITON for _, reason, _ in compiles)
        self.hit_rate = hit_rate(self._outcomes | {"fallback": seen["fallback"] - left_out})
        self._missed = [key for outcome, _, key in compiles if outcome == "compiled"]
        self._why: list[str] = []

    def ask_why(self) -> None:
        """A server that is away or slow costs the reasons, and little time."""
        if not self._missed:
            return
        query = urlencode({"key": self._missed[:_MAX_EXPLAINED]}, doseq=True)
        with contextlib.suppress(Error, LookupError, TypeError):
            said = api_at(None).call(f"/v1/misses?{query}", None, _ASK_SECONDS)
            latest = {miss["key"]: miss for miss in reversed(said["misses"])}.values()
            lines = Counter(f"{miss['kernel']} missed: {miss['reason']}" for miss in latest)
            counted = [f"{line} ({n} times)" if n > 1 else line for line, n in lines.items()]
            self._why = [printable(line) for line in counted + churn_lines(said["churn"])]

    def as_text(self) -> str:
        if not self._kernels:
            return "cuKiln: no kernel was served"
        counts = [f"{n} {OUTCOME_LABELS[name]}" for name, n in self._outcomes.items() if n]
        kernels = f"{self._kernels} kernels" if self._kernels > 1 else "1 kernel"
        lines = [f"cuKiln: {kernels}: {', '.join(counts)}"]
        lines += [f"  {count} left the fast path: {why}" for why, count in self._reasons.items()]
        return "\n".join(lines + [f"  {line}" for line in self._tuning_lines() + self._why])

    def as_json(self) -> str:
        figures = {"outcomes": self._outcomes, "hit_rate": self.hit_rate, "reasons": self._reasons}
        tuning = {"tuning": self._tuning} if self._tuning else {}
        return json.dumps(figures | {"misses": self._why} | tuning, indent=2) + "\n"

    def as_markdown(self) -> str:
        if self.hit_rate is None:
            return "\n### cuKiln: no kernel was served\n"
        rows = [(OUTCOME_LABELS[name], count) for name, count in self._outcomes.items()]
        rows += [(f"left the fast path: {why}", count) for why, count in self._reasons.items()]
        head = f"\n### cuKiln: hit rate {self.hit_rate:.1%}\n\n| Outcome | Kernels |\n|---|--:|\n"
        table = head + "".join(f"| {label} | {count} |\n" for label, count in rows)
        # Indented, so that a kernel's name stays text.
        why = "".join(f"    {line}\n" for line in self._tuning_lines() + self._why)
        return f"{table}\n{why}" if why else table

    def _tuning_lines(self) -> list[str]:
        return [
            _SWEEP_LINES[outcome].format(
                f"{total['sweeps']} sweeps" if total["sweeps"] > 1 else "1 sweep",
                f"{total['seconds']:.2f} s",
            )
            for outcome, total in self._tuning.items()
        ]

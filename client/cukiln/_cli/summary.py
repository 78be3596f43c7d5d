"""What became of the compiles of one `cukiln run`, as text, JSON and Markdown."""

import json
from collections import Counter

from cukiln._cli.tables import OUTCOME_LABELS
from cukiln_core.replies import hit_rate


class Summary:
    def __init__(self, compiles: list[list[str]]) -> None:
        """Each compile is its outcome, and its reason for leaving the fast path or None."""
        seen = Counter(outcome for outcome, _ in compiles)
        self._kernels = len(compiles)
        self._outcomes = {outcome: seen[outcome] for outcome in OUTCOME_LABELS}
        self._reasons = dict(Counter(reason for _, reason in compiles if reason).most_common())
        self.hit_rate = hit_rate(self._outcomes)

    def as_text(self) -> str:
        if not self._kernels:
            return "cuKiln: no kernel was served"
        counts = [f"{n} {OUTCOME_LABELS[name]}" for name, n in self._outcomes.items() if n]
        lines = [f"cuKiln: {self._kernels} kernel{'s' * (self._kernels > 1)}: {', '.join(counts)}"]
        lines += [f"  {count} left the fast path: {why}" for why, count in self._reasons.items()]
        return "\n".join(lines)

    def as_json(self) -> str:
        figures = {"outcomes": self._outcomes, "hit_rate": self.hit_rate, "reasons": self._reasons}
        return json.dumps(figures, indent=2) + "\n"

    def as_markdown(self) -> str:
        if self.hit_rate is None:
            return "\n### cuKiln: no kernel was served\n"
        rows = [(OUTCOME_LABELS[name], count) for name, count in self._outcomes.items()]
        rows += [(f"left the fast path: {why}", count) for why, count in self._reasons.items()]
        head = f"\n### cuKiln: hit rate {self.hit_rate:.1%}\n\n| Outcome | Kernels |\n|---|--:|\n"
        return head + "".join(f"| {label} | {count} |\n" for label, count in rows)

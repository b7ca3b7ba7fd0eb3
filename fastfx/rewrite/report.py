"""The account that a rewriter gives of itself."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from fastfx.formats import Versioned

_REASONS_SHOWN = 12


@dataclass(frozen=True)
class RewriteReport(Versioned):
    """What rules did, and why they did no more. It is true if any rule was used.

    Attributes:
        uses: How often each rule was used, by name.
        declined: The rule and the reason for each node whose match raised `NoMatch`.
        near_misses: For each rule, the nodes at which most of it matched, and what stopped it.
        unsettled: The rules that kept rewriting their own results, and were stopped.
    """

    _FORMAT = 1

    uses: dict[str, int] = field(default_factory=dict)
    declined: dict[str, str] = field(default_factory=dict)
    near_misses: dict[str, dict[str, str]] = field(default_factory=dict)
    unsettled: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.uses)

    def why(self, rule: Any) -> str:
        """Say what became of a rule, given as itself or by name, and why near misses failed."""
        name = getattr(rule, "name", rule)
        misses = self.near_misses.get(name, {})
        lines = [f"{name}: used {_times(self.uses.get(name, 0))}"]
        lines += [f"  not at {node}: {reason}" for node, reason in misses.items()]
        if not misses and name not in self.uses:
            lines.append("  no node calls the operator that its pattern returns")
        return "\n".join(lines)

    def __str__(self) -> str:
        lines = [f"rules were used {_times(sum(self.uses.values()))}"]
        lines += [f"  {name}: {count:,}" for name, count in Counter(self.uses).most_common()]
        example = {reason: node for node, reason in reversed(self.declined.items())}
        counts = Counter(self.declined.values())
        for reason, count in counts.most_common(_REASONS_SHOWN):
            others = f" and {count - 1:,} more" if count > 1 else ""
            lines.append(f"  declined at {example[reason]}{others}: {reason}")
        if len(counts) > _REASONS_SHOWN:
            lines.append(f"  and {len(counts) - _REASONS_SHOWN:,} more reasons, in .declined")
        if self.unsettled:
            lines.append(f"  stopped, because they never settle: {', '.join(self.unsettled)}")
        return "\n".join(lines)


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count:,} times"

"""The account that a fold gives of itself."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from fastfx.formats import Versioned
from fastfx.rewrite.report import RewriteReport

_REASONS_SHOWN = 12


@dataclass(frozen=True)
class FoldReport(Versioned):
    """What was folded, what that cost, and why other nodes were left. Nodes go by name.

    Attributes:
        folded: The calls that no longer run, because their values are constant.
        stored: Those of them whose values are kept.
        pruned: Other calls that were removed, being pure and unused.
        bytes_added: The memory that the stored values take.
        bytes_freed: The memory of the weights that were dropped.
        left: The reason for each node that stays although its inputs are constant.
    """

    _FORMAT = 1

    folded: tuple[str, ...] = ()
    stored: tuple[str, ...] = ()
    pruned: tuple[str, ...] = ()
    bytes_added: int = 0
    bytes_freed: int = 0
    left: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [
            f"folded {len(self.folded):,} nodes into {len(self.stored):,} constants, "
            f"pruned {len(self.pruned):,}; "
            f"{self.bytes_added:,} bytes added, {self.bytes_freed:,} freed"
        ]
        example = {reason: name for name, reason in reversed(self.left.items())}
        counts = Counter(self.left.values())
        for reason, count in counts.most_common(_REASONS_SHOWN):
            others = f" and {count - 1:,} more" if count > 1 else ""
            lines.append(f"  left {example[reason]}{others}: {reason}")
        if len(counts) > _REASONS_SHOWN:
            lines.append(f"  and {len(counts) - _REASONS_SHOWN:,} more reasons, in .left")
        return "\n".join(lines)


@dataclass(frozen=True)
class SimplifyReport(FoldReport):
    """The account of a fold, and under `rules` that of the rewriting before it."""

    rules: RewriteReport = field(default_factory=RewriteReport)

    def __str__(self) -> str:
        return f"{self.rules}\n{super().__str__()}"

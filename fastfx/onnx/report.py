"""The account of a folded or simplified ONNX file."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from fastfx.formats import Versioned
from fastfx.tables import Reason, change_table, count_row, grouped_reasons, size_row, wrapped

_RULES_SHOWN = 6


@dataclass
class Outcome:
    """What a transform tells of its work. The fields become those of a `Report`."""

    skipped: Sequence[dict[str, str]] = ()
    notes: list[str] = field(default_factory=list)
    rules: dict[str, int] = field(default_factory=dict)
    declined: Sequence[dict[str, str]] = ()


@dataclass(frozen=True)
class Report(Versioned):
    """What a fold changed. Each pair is (before, after), and counts cover every depth.

    Attributes:
        operators: The number of nodes of each operator.
        initializers, initializer_bytes: Their number, and the size of their data.
        file_bytes: The size of the model's files, external data included.
        files: The files that were written, the model first. A dry run has none.
        skipped: For each node that might have folded and stays, its `operator`, its first `output`,
            the `reason` and, if there is one, the `option` that would help.
        notes: What else kept the fold from going as far as it might.
        difference: The largest that the check found in any output, if there was a check.
        rules: How often `simplify` used each rewrite rule.
        declined: The rewrites that `simplify` matched and did not make, in the form of `skipped`.
    """

    _FORMAT = 2

    operators: dict[str, tuple[int, int]]
    initializers: tuple[int, int]
    initializer_bytes: tuple[int, int]
    file_bytes: tuple[int, int]
    files: tuple[str, ...]
    skipped: tuple[dict[str, str], ...]
    notes: tuple[str, ...]
    difference: float | None
    rules: dict[str, int] = field(default_factory=dict)
    declined: tuple[dict[str, str], ...] = ()

    @property
    def nodes(self) -> tuple[int, int]:
        """The number of all nodes."""
        counts = self.operators.values()
        return sum(before for before, _ in counts), sum(after for _, after in counts)

    def as_dict(self) -> dict[str, Any]:
        """Return the report in a form that `json` can write."""
        return {"nodes": self.nodes, **asdict(self)}

    def __setstate__(self, state: tuple[int, dict[str, Any]]) -> None:
        version, fields = state
        if version == 1:
            state = 2, {**fields, "rules": {}, "declined": ()}
        super().__setstate__(state)

    def __str__(self) -> str:
        totals = [
            count_row("all nodes", *self.nodes),
            count_row("initializers", *self.initializers),
            size_row("initializer size", *self.initializer_bytes),
            size_row("file size", *self.file_bytes),
        ]
        lines = change_table(self.operators, totals)
        if self.rules:
            used = [f"{name} {uses:,}" for name, uses in Counter(self.rules).most_common()]
            more = f" and {len(used) - _RULES_SHOWN} more" if len(used) > _RULES_SHOWN else ""
            lines += ["", *wrapped(f"rules used: {', '.join(used[:_RULES_SHOWN])}{more}")]
        lines += grouped_reasons("not folded:", _reasons(self.skipped))
        lines += grouped_reasons("not rewritten:", _reasons(self.declined))
        for note in self.notes:
            lines += wrapped(f"note: {note}")
        if self.difference is not None:
            verdict = f"differ by at most {self.difference:.2g}" if self.difference else "are equal"
            lines.append(f"check passed: under onnxruntime, the outputs {verdict}")
        return "\n".join(lines)


def _reasons(entries: Iterable[dict[str, str]]) -> list[Reason]:
    return [
        Reason(entry["operator"], entry["output"], entry["reason"], entry.get("option", ""))
        for entry in entries
    ]

"""The account of a folded ONNX file."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from fastfx.formats import Versioned

_REASONS_SHOWN = 20


@dataclass(frozen=True)
class Report(Versioned):
    """What a fold changed. Each pair is (before, after), and counts cover every depth.

    Attributes:
        operators: The number of nodes of each operator.
        initializers, initializer_bytes: Their number, and the size of their data.
        file_bytes: The size of the model's files, external data included.
        files: The files that were written, the model first.
        skipped: For each node that stays although its inputs are constant, its `operator`, its
            first `output` and the `reason`.
        notes: What else kept the fold from going as far as it might.
        difference: The largest that the check found in any output, if there was a check.
    """

    _FORMAT = 1

    operators: dict[str, tuple[int, int]]
    initializers: tuple[int, int]
    initializer_bytes: tuple[int, int]
    file_bytes: tuple[int, int]
    files: tuple[str, ...]
    skipped: tuple[dict[str, str], ...]
    notes: tuple[str, ...]
    difference: float | None

    @property
    def nodes(self) -> tuple[int, int]:
        """The number of all nodes."""
        counts = self.operators.values()
        return sum(before for before, _ in counts), sum(after for _, after in counts)

    def as_dict(self) -> dict[str, Any]:
        """Return the report in a form that `json` can write."""
        return {"nodes": self.nodes, **asdict(self)}

    def __str__(self) -> str:
        by_change = sorted(self.operators.items(), key=lambda row: (row[1][1] - row[1][0], row[0]))
        rows = [("operator", "before", "after", "change")]
        rows += [_counts(_printable(label), *pair) for label, pair in by_change]
        totals = [
            _counts("all nodes", *self.nodes),
            _counts("initializers", *self.initializers),
            _sizes("initializer size", *self.initializer_bytes),
            _sizes("file size", *self.file_bytes),
        ]
        lines = _table(rows + totals)
        rule = "-" * len(lines[0])
        lines[len(rows) : len(rows)] = [rule]
        lines.insert(1, rule)
        lines += [*self._reasons(), *(_printable(f"note: {note}") for note in self.notes)]
        if self.difference is not None:
            verdict = f"differ by at most {self.difference:.2g}" if self.difference else "are equal"
            lines.append(f"check passed: under onnxruntime, the outputs {verdict}")
        return "\n".join(lines)

    def _reasons(self) -> list[str]:
        groups: dict[tuple[str, str], list[str]] = {}
        for entry in self.skipped:
            groups.setdefault((entry["operator"], entry["reason"]), []).append(entry["output"])
        lines = ["", "skipped, although their inputs are constant:"] if groups else []
        commonest = sorted(groups.items(), key=lambda group: -len(group[1]))
        for (operator, reason), outputs in commonest[:_REASONS_SHOWN]:
            others = f" and {len(outputs) - 1:,} more" if len(outputs) > 1 else ""
            lines.append(_printable(f"  {operator} ({outputs[0]}{others}): {reason}"))
        if len(groups) > _REASONS_SHOWN:
            lines.append(f"  and {len(groups) - _REASONS_SHOWN:,} more reasons: --json lists all")
        return lines


def _printable(text: str) -> str:
    """Keep a name from the file from breaking a line or steering the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _counts(label: str, before: int, after: int) -> tuple[str, str, str, str]:
    return label, f"{before:,}", f"{after:,}", f"{after - before:+,}" if after != before else ""


def _sizes(label: str, before: int, after: int) -> tuple[str, str, str, str]:
    change = ("+" if after > before else "-") + _size(abs(after - before))
    return label, _size(before), _size(after), change if after != before else ""


def _size(count: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} B"


def _table(rows: Sequence[tuple[str, ...]]) -> list[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        "   ".join([label.ljust(first), *map(str.rjust, cells, widths)]).rstrip()
        for label, *cells in rows
    ]

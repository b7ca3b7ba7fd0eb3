"""The text of the reports that the commands print: a table of changes, and grouped reasons."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

WIDTH = 100
OPERATORS_SHOWN = 10
REASONS_SHOWN = 4
_LONGEST_NAME = 44
# Reasons that differ only in these are one group.
_DETAILS = re.compile(r"'[^']*'|\b\d[\d,]*")

Row = tuple[str, str, str, str]


def count_row(label: str, before: int, after: int) -> Row:
    """Make the row for a number of things."""
    return label, f"{before:,}", f"{after:,}", f"{after - before:+,}" if after != before else ""


def size_row(label: str, before: int, after: int) -> Row:
    """Make the row for a number of bytes."""
    change = ("+" if after > before else "-") + _size(abs(after - before))
    return label, _size(before), _size(after), change if after != before else ""


def change_table(operators: Mapping[str, tuple[int, int]], totals: Sequence[Row]) -> list[str]:
    """Lay out the operators whose counts changed most, the sum of the others, and the totals."""
    ranked = sorted(operators.items(), key=lambda row: (-abs(row[1][1] - row[1][0]), row[0]))
    if len(others := ranked[OPERATORS_SHOWN - 1 :]) > 1:
        before, after = map(sum, zip(*(counts for _, counts in others), strict=True))
        ranked[OPERATORS_SHOWN - 1 :] = [(f"{len(others)} other operators", (before, after))]
    rows = [("operator", "before", "after", "change")]
    rows += [count_row(short_name(label), *counts) for label, counts in ranked]
    first, *widths = (max(map(len, column)) for column in zip(*rows, *totals, strict=True))
    lines = [
        "   ".join([label.ljust(first), *map(str.rjust, cells, widths)]).rstrip()
        for label, *cells in (*rows, *totals)
    ]
    rule = "-" * len(lines[0])
    return [lines[0], rule, *lines[1 : len(rows)], rule, *lines[len(rows) :]]


class Reason(NamedTuple):
    """Why a node was left as it is, and the option that would change that, if there is one."""

    operator: str
    node: str
    text: str
    option: str = ""


def grouped_reasons(heading: str, reasons: Iterable[Reason]) -> list[str]:
    """List the commonest reasons, each with its operators and one node as an example."""
    groups: dict[str, list[Reason]] = {}
    for reason in reasons:
        groups.setdefault(_DETAILS.sub("", reason.text), []).append(reason)
    if not groups:
        return []
    # A group that the user can do something about comes first.
    ranked = sorted(groups.values(), key=lambda group: (not group[0].option, -len(group)))
    lines = ["", heading]
    for group in ranked[:REASONS_SHOWN]:
        lines += wrapped(_describe(group), "  ")
    if len(ranked) > REASONS_SHOWN:
        lines.append(f"  and {len(ranked) - REASONS_SHOWN:,} more: --json lists every node")
    return lines


def _describe(group: list[Reason]) -> str:
    # The largest number in an option is the limit that helps the whole group.
    example = max(group, key=lambda reason: (len(reason.option), reason.option))
    operators = list(dict.fromkeys(reason.operator for reason in (example, *group)))
    kinds = ", ".join(map(short_name, operators[:3])) + (", ..." if len(operators) > 3 else "")
    others = f" and {len(group) - 1:,} more" if len(group) > 1 else ""
    advice = f"; try {example.option}" if example.option else ""
    return f"{kinds} ({short_name(example.node)}{others}): {example.text}{advice}"


def wrapped(text: str, indent: str = "") -> list[str]:
    """Break a text into lines that fit the screen, and keep each option beside its value."""
    glued = re.sub(r"(--[a-z-]+) ", "\\1\0", _printable(text))
    lines = textwrap.wrap(
        glued, WIDTH, initial_indent=indent, subsequent_indent="    ", break_on_hyphens=False
    )
    return [line.replace("\0", " ") for line in lines]


def short_name(name: str) -> str:
    """Return the end of a name from a file, in characters that cannot steer the terminal."""
    name = _printable(name)
    return name if len(name) <= _LONGEST_NAME else "..." + name[3 - _LONGEST_NAME :]


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _size(count: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} B"

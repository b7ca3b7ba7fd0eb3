"""The account of a frozen `.pt2` file."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from torch import fx
from torch.export import ExportedProgram

from fastfx.passes.fold.plan import SIZE_LIMIT
from fastfx.passes.report import FoldReport, SimplifyReport
from fastfx.tables import Reason, change_table, count_row, grouped_reasons, size_row
from fastfx.torch.dialect.copies import storages_of
from fastfx.torch.dialect.dialect import name_of
from fastfx.torch.dialect.tensors import tensors_in

_BYTES_NEEDED = re.compile(r"would add ([\d,]+) bytes")


@dataclass(frozen=True)
class ProgramReport:
    """What freezing a file changed, in the form of the ONNX report. Each pair is (before, after).

    Attributes:
        fold: The account of the fold, by node.
        skipped: Its reasons, each with the node's operator and any option that would help.
        files: The file that was written. A dry run has none.
        difference: The largest that the check found in any output, if there was a check.
        notes: What else the user should know, such as a name to skip that no node has.
    """

    fold: FoldReport
    operators: dict[str, tuple[int, int]]
    weights: tuple[int, int]
    weight_bytes: tuple[int, int]
    file_bytes: tuple[int, int]
    files: tuple[str, ...]
    skipped: tuple[dict[str, str], ...]
    difference: float | None
    notes: tuple[str, ...] = ()

    @property
    def nodes(self) -> tuple[int, int]:
        """The number of all calls, at every depth."""
        counts = self.operators.values()
        return sum(before for before, _ in counts), sum(after for _, after in counts)

    def as_dict(self) -> dict[str, Any]:
        """Return the report in a form that `json` can write, with the fields of `fold` in it."""
        fields = asdict(self)
        return {"nodes": self.nodes, **fields.pop("fold"), **fields}

    def __str__(self) -> str:
        totals = [
            count_row("all nodes", *self.nodes),
            count_row("weights", *self.weights),
            size_row("weight size", *self.weight_bytes),
            size_row("file size", *self.file_bytes),
        ]
        lines = change_table(self.operators, totals)
        lines += grouped_reasons("not folded:", (Reason(*each.values()) for each in self.skipped))
        if isinstance(self.fold, SimplifyReport):
            lines += ["", str(self.fold.rules)]
        lines += [f"note: {note}" for note in self.notes]
        if self.difference is not None:
            verdict = f"differ by at most {self.difference:.2g}" if self.difference else "are equal"
            lines.append(f"check passed: the outputs {verdict}")
        return "\n".join(lines)


def report_on(
    original: ExportedProgram,
    frozen: Any,
    file_bytes: tuple[int, int],
    files: tuple[str, ...],
    difference: float | None,
) -> ProgramReport:
    """Compare a program with its frozen form."""
    before, after = (Counter(name for _, name in _calls(each)) for each in (original, frozen))
    operators = dict(_calls(frozen))
    skipped = (
        {"operator": operators.get(name, "weight"), "output": name, **_advice(reason)}
        for name, reason in frozen.report.left.items()
    )
    return ProgramReport(
        fold=frozen.report,
        operators={name: (before[name], after[name]) for name in sorted(before | after)},
        weights=(len(_weights(original)), len(_weights(frozen))),
        weight_bytes=(weight_bytes(original), weight_bytes(frozen)),
        file_bytes=file_bytes,
        files=files,
        skipped=tuple(skipped),
        difference=difference,
    )


def weight_bytes(program: ExportedProgram) -> int:
    """Return the memory that a program's weights take."""
    return sum(storage.nbytes() for storage in storages_of(_weights(program)))


def _weights(program: ExportedProgram) -> list[Any]:
    return tensors_in([program.state_dict, program.constants])


def nodes_of(program: ExportedProgram) -> Iterator[fx.Node]:
    """Yield the nodes of a program, at every depth."""
    for module in program.graph_module.modules():
        if isinstance(module, fx.GraphModule):
            yield from module.graph.nodes


def _calls(program: ExportedProgram) -> Iterator[tuple[str, str]]:
    """Yield the name and the operator of each call."""
    return ((n.name, name_of(n.target)) for n in nodes_of(program) if n.op.startswith("call"))


def _advice(reason: str) -> dict[str, str]:
    """Return a reason, with its advice in the words of the command line."""
    if size := _BYTES_NEEDED.search(reason):
        limit = max(int(size[1].replace(",", "")), SIZE_LIMIT + 1)
        return {
            "reason": reason.partition(": raise size_limit")[0],
            "option": f"--size-limit {limit}",
        }
    return {"reason": reason.replace("list it in pure=", "call fastfx.freeze with it in pure=")}

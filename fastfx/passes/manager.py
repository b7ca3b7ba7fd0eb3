"""Running a list of passes, once or until they change nothing."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from fastfx.analysis.comparison import Numbers
from fastfx.errors import FastfxError
from fastfx.formats import Versioned
from fastfx.ir.flow import Flow
from fastfx.passes.subject import Subject, is_program

Pass = Callable[[Any], Any]


class PassError(FastfxError, RuntimeError):
    """A pass raised, or left a graph that fails `lint`. The original error is the cause."""


@dataclass(frozen=True)
class PassRun:
    """One run of one pass. Rounds count from 1."""

    round: int
    name: str
    changed: bool
    seconds: float
    nodes_before: int
    nodes_after: int


@dataclass
class PassReport(Versioned):
    """What a pass manager did. It is true if anything changed, and prints as a table.

    Attributes:
        subject: The module or graph, which is a new one only if a pass returned one.
        runs: Each run of each pass, in order.
        converged: Whether the last round changed nothing.
    """

    _FORMAT = 1

    subject: Any = field(repr=False)
    runs: list[PassRun] = field(default_factory=list)
    converged: bool = False

    @property
    def changed(self) -> bool:
        """Whether any pass changed anything."""
        return any(run.changed for run in self.runs)

    modified = changed  # With `graph_module`, what PyTorch's pass manager reads.

    @property
    def graph_module(self) -> Any:
        return Subject(self.subject).module

    def __bool__(self) -> bool:
        return self.changed

    def __str__(self) -> str:
        width = max((len(run.name) for run in self.runs), default=4)
        lines = [f"round  {'pass':{width}}  changed        ms  nodes"]
        lines += [
            f"{run.round:5}  {run.name:{width}}  {'yes' if run.changed else 'no':7}  "
            f"{run.seconds * 1e3:8.2f}  {run.nodes_before:,} -> {run.nodes_after:,}"
            for run in self.runs
        ]
        return "\n".join(lines)


class PassManager:
    """Runs passes in order on a module or graph, and recompiles the module once, at the end.

    A pass is a callable that takes the module or graph. It returns whether it changed it, or a
    `PassResult` as PyTorch's `PassBase` does, or a module or graph to go on with, or None. A
    manager is a pass too.

    Args:
        max_rounds: The list is run again, up to this many times in all, while it changes anything.
        lint: Whether to check the graph after each pass.
    """

    def __init__(
        self, passes: Iterable[Pass] = (), *, max_rounds: int = 1, lint: bool = False
    ) -> None:
        self.passes = list(passes)
        for step in self.passes:
            if not callable(step):
                raise TypeError(f"a pass must be callable, not {step!r}")
        if max_rounds < 1:
            raise ValueError(f"max_rounds must be at least 1, not {max_rounds}")
        self.max_rounds = max_rounds
        self.lint = lint

    def __call__(self, subject: Any) -> PassReport:
        """Run the passes.

        Raises:
            PassError: It names the pass that failed. The edits made until then remain.
        """
        report, work = PassReport(subject), Subject(subject)
        if self.lint:
            work.graph.lint()  # A graph that was broken already is no fault of the first pass.
        try:
            for number in range(1, self.max_rounds + 1):
                first = len(report.runs)
                for step in self.passes:
                    work = self._run(step, number, work, report)
                report.converged = not any(run.changed for run in report.runs[first:])
                if report.converged:
                    break
        except BaseException:
            # With a broken graph the module keeps its last code, and the first error is the news.
            with suppress(Exception):
                work.graph.lint()
                work.refresh()
            raise
        if work.is_stale:
            work.refresh()
        return report

    def _run(self, step: Pass, number: int, work: Subject, report: PassReport) -> Subject:
        """Run one pass, record it, and return what the next one works on."""
        name, nodes_before = _name_of(step), len(work.graph.nodes)
        before = None if _always_says(step) else Numbers(Flow(work.graph))
        start = time.perf_counter()
        try:
            with work.postponing():
                subject, changed = _read_result(step(report.subject), report.subject)
        except Exception as error:
            raise PassError(f"the pass {name} raised {type(error).__name__}: {error}") from error
        seconds = time.perf_counter() - start

        after = Subject(subject)
        if self.lint:
            try:
                after.graph.lint()
            except Exception as error:
                raise PassError(f"the pass {name} broke the graph: {error}") from error
        edited = before is not None and not before.matches(after.graph)
        changed = edited if changed is None else changed
        after.is_stale = work.is_stale or changed or edited
        if subject is not report.subject and work.is_stale:
            work.refresh()  # The caller still holds it.
        report.subject = subject
        report.runs.append(
            PassRun(number, name, changed, seconds, nodes_before, len(after.graph.nodes))
        )
        return after


def _read_result(result: Any, subject: Any) -> tuple[Any, bool | None]:
    """Return what to go on with, and whether the pass says that it changed anything."""
    if result is None:
        return subject, None
    if isinstance(result, int):  # Some passes count their rewrites.
        return subject, bool(result)
    if isinstance(result, PassReport):
        return result.subject, result.changed
    if hasattr(result, "modified") and hasattr(result, "graph_module"):
        return result.graph_module, bool(result.modified)
    if hasattr(result, "create_node") and hasattr(subject, "recompile"):
        if result is not subject.graph:
            subject.graph = result
        return subject, None
    if hasattr(result, "create_node") or hasattr(result, "recompile") or is_program(result):
        return result, None
    return subject, None


def _unwrap(step: Pass) -> Pass:
    return step.func if isinstance(step, functools.partial) else step


def _name_of(step: Pass) -> str:
    return str(getattr(_unwrap(step), "__name__", type(_unwrap(step)).__name__))


def _always_says(step: Pass) -> bool:
    """Tell whether a pass is one of ours, whose answer needs no checking."""
    return str(getattr(_unwrap(step), "__module__", "")).startswith("fastfx.passes.")

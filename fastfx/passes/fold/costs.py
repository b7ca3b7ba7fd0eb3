"""What a fold needs to know to weigh the work that it saves against checking its weights."""

from __future__ import annotations

from typing import Any, Protocol


class Costs(Protocol):
    """Estimates of time, each as the number of bytes that could be read in it."""

    #: Why a node stays that is not worth folding, as words for the report.
    reason: str

    def of_check(self, source: Any) -> int:
        """Return the cost of checking a source's contents on a call, or 0 if it always pays."""

    def of_call(
        self, node: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
    ) -> int | None:
        """Return the cost of running a node, or None if it reads only shapes and types."""

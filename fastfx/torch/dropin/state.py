"""What the switch accelerates, as `status()` tells it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Status:
    """What is accelerated in this process.

    `active` names the parts that are on, and `inactive` gives the reason for each of the others.
    `handovers` counts, by PyTorch function, the calls that a fast path left to it, and `reasons`
    counts them by cause, where the fast path tells it.
    """

    installed: bool
    torch_version: str | None
    active: tuple[str, ...]
    inactive: dict[str, str]
    handovers: dict[str, int]
    reasons: dict[str, dict[str, int]]

    def table(self) -> str:
        """Return one line for each part."""
        states = dict.fromkeys(self.active, "on")
        states.update((name, f"off: {reason}") for name, reason in self.inactive.items())
        width = max(map(len, states))
        return "\n".join(f"  {name:{width}}  {state}" for name, state in states.items())

    def handover_table(self) -> str:
        """Return the hand-overs, most frequent first, each above its reasons."""
        lines = ["calls handed over to PyTorch" + ("" if self.handovers else ": none")]
        for name, count in _by_count(self.handovers):
            lines.append(f"  {count:9,}  {name}")
            lines += [f"  {n:18,}  {why}" for why, n in _by_count(self.reasons.get(name, {}))]
        return "\n".join(lines)

    def __str__(self) -> str:
        torch = f"torch {self.torch_version or 'is not imported'}"
        heading = f"fastfx is {'on' if self.installed else 'off'}; {torch}"
        return "\n".join([heading, self.table(), self.handover_table()])


def _by_count(counts: dict[str, int]) -> list[tuple[str, int]]:
    return sorted(counts.items(), key=lambda item: -item[1])

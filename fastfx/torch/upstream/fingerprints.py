"""The table of PyTorch code that fastfx knows, which scripts/fingerprint writes."""

from functools import cache
from pathlib import Path

FINGERPRINTS = Path(__file__).with_name("fingerprints.txt")

Release = tuple[int, ...]


@cache
def parse_release(text: str) -> Release:
    return tuple(map(int, text.split(".")))


@cache
def known_fingerprints() -> dict[tuple[str, str], frozenset[Release]]:
    """Return the releases of torch in which each name has each fingerprint."""
    rows = (line.split() for line in FINGERPRINTS.read_text().splitlines() if line[0] != "#")
    return {(name, code): frozenset(map(parse_release, rest)) for name, code, *rest in rows}


@cache
def known_names() -> frozenset[str]:
    """Return the names that some part lists. Each is defined by at least one release."""
    return frozenset(name for name, _ in known_fingerprints())

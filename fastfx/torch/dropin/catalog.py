"""The parts of the drop-in. Each subpackage lists its own as `PARTS` in `parts.py`.

A `parts.py` imports torch only in `apply`. After a change to what a part lists as upstream,
run scripts/fingerprint.
"""

import importlib
import pkgutil
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

from fastfx.torch.upstream.part import Part


@cache
def all_parts() -> tuple[Part, ...]:
    """Return every part, each after those that it needs."""
    rooms = (room.name for room in pkgutil.iter_modules([str(Path(__file__).parent)]) if room.ispkg)
    modules = (importlib.import_module(f"{__package__}.{room}.parts") for room in rooms)
    parts: dict[str, Part] = {part.name: part for module in modules for part in module.PARTS}
    order = TopologicalSorter({name: part.needs for name, part in parts.items()}).static_order()
    return tuple(parts[name] for name in order if name in parts)

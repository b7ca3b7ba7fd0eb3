"""The parts of the drop-in. Each module here declares `PARTS`, and imports torch only in `apply`.

After a change to what a part lists as upstream, run scripts/fingerprint.
"""

import importlib
import pkgutil
from functools import cache
from graphlib import TopologicalSorter

from fastfx.torch.dropin.part import Part


@cache
def all_parts() -> tuple[Part, ...]:
    """Every part, each after those that it needs."""
    modules = (
        importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)
    )
    parts: dict[str, Part] = {part.name: part for module in modules for part in module.PARTS}
    order = TopologicalSorter({name: part.needs for name, part in parts.items()}).static_order()
    return tuple(parts[name] for name in order if name in parts)

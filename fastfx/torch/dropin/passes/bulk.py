"""Skip needless recompilation in a pass that builds many submodules at once."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch.fx import GraphModule


@contextmanager
def up_to_date(submodules: Sequence[GraphModule]) -> Iterator[None]:
    """Keep a parent's `recompile` from reaching these modules, which nobody else has seen yet."""
    try:
        for submodule in submodules:
            vars(submodule)["recompile"] = lambda: None
        yield
    finally:
        for submodule in submodules:
            vars(submodule).pop("recompile", None)

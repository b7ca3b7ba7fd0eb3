"""Tell whether the torch code in this process is code that fastfx was written against."""

import inspect
import sys
from collections.abc import Container, Iterable, Iterator
from functools import cache
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from fastfx.torch.dropin.originals import original
from fastfx.torch.dropin.outline import Definition, digest, outline

FINGERPRINTS = Path(__file__).with_name("fingerprints.txt")

Release = tuple[int, ...]

# Decorators that put no function of their own around the one that they decorate.
_TRANSPARENT = (
    "@compatibility",
    "@property",
    "@staticmethod",
    "@classmethod",
    "@overload",
    "@functools.wraps",
)


class Unsupported(Exception):
    """Why a part cannot go on in this process."""


def parse_release(text: str) -> Release:
    return tuple(map(int, text.split(".")))


@cache
def _known() -> dict[tuple[str, str], frozenset[Release]]:
    """The releases of torch in which each name has each fingerprint."""
    rows = (line.split() for line in FINGERPRINTS.read_text().splitlines() if line[0] != "#")
    return {(name, code): frozenset(map(parse_release, rest)) for name, code, *rest in rows}


@cache
def _definitions(module: str) -> dict[str, Definition]:
    if module not in sys.modules:
        raise Unsupported(f"{module} has not been imported")
    try:
        return outline(inspect.getsourcefile(sys.modules[module]) or "")
    except (OSError, TypeError, ValueError) as error:
        raise Unsupported(f"the source of {module} cannot be read") from error


@cache
def _releases(name: str) -> frozenset[Release]:
    module, _, qualname = name.partition(":")
    releases = _known().get((name, digest(_definitions(module), qualname)))
    if releases is None:
        raise Unsupported(f"{module}.{qualname} is not a version that fastfx knows")
    return releases


def variant(name: str) -> Release:
    """The oldest known release whose code for `name` is the code here, such as (2, 14, 0)."""
    return min(_releases(name))


def _functions(value: Any) -> Iterator[Any]:
    """The functions that a class attribute is made of."""
    if isinstance(value, property):
        yield from filter(None, (value.fget, value.fset, value.fdel))
    else:
        yield value.__func__ if isinstance(value, staticmethod | classmethod) else value


def _comes_from(function: Any, module: ModuleType, definition: Definition) -> bool:
    for line in definition.lines:
        if line.lstrip().startswith("def "):
            break
        if line.lstrip().startswith("@") and not line.lstrip().startswith(_TRANSPARENT):
            function = getattr(function, "__wrapped__", function)
    return (
        isinstance(function, FunctionType)
        and function.__globals__ is vars(module)
        and function.__code__.co_filename == module.__file__
        and function.__code__.co_firstlineno in definition.numbers
    )


def _record(module: ModuleType, qualname: str, definition: Definition, unwrap: bool) -> None:
    """Note the live object as the original, unless it is not what the source defines."""
    *path, attribute = qualname.split(".")
    owner: Any = module
    for step in path:
        owner = getattr(owner, step, None)
    live = inspect.getattr_static(owner, attribute, None)
    if unwrap:
        live = getattr(live, "__wrapped__", live)
    record = original(f"{module.__name__}:{qualname}")
    if live is not None and live is record.replacement:
        return
    if definition.kind == "def" and not all(
        _comes_from(function, module, definition) for function in _functions(live)
    ):
        raise Unsupported(f"{module.__name__}.{qualname} has been patched by other code")
    record.function = live


def recognise(names: Iterable[str], wrappable: Container[str] = ()) -> Release:
    """Check upstream code whose modules are imported, and fill in its `original` records.

    Returns the oldest release that has all of this code. Raises Unsupported if there is none, or
    if what runs under one of the names is not what the source says. A class stands for all of
    its methods. A name in `wrappable` may have somebody's wrapper around it.
    """
    common: frozenset[Release] | None = None
    for name in names:
        common = _releases(name) if common is None else common & _releases(name)
        module, _, wanted = name.partition(":")
        if not common:
            raise Unsupported(f"no known torch has this {module}.{wanted} with the code around it")
        for qualname, definition in _definitions(module).items():
            if qualname == wanted or qualname.startswith(wanted + "."):
                _record(sys.modules[module], qualname, definition, name in wrappable)
    return min(common or [()])

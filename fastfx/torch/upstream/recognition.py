"""Tell whether the torch code in this process is code that fastfx was written against."""

import contextlib
import inspect
import sys
from collections.abc import Container, Iterable, Iterator, Mapping
from functools import cache
from types import FunctionType, ModuleType
from typing import Any

from fastfx.torch.upstream.fingerprints import Release, known_fingerprints
from fastfx.torch.upstream.originals import original
from fastfx.torch.upstream.outline import Definition, digest, outline

# Decorators that put no function of their own around the one that they decorate.
_TRANSPARENT = (
    "@compatibility",
    "@property",
    "@staticmethod",
    "@classmethod",
    "@overload",
    "@final",
    "@functools.wraps",
)


class Unsupported(Exception):
    """Why a part cannot go on in this process."""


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
    releases = known_fingerprints().get((name, digest(_definitions(module), qualname)))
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
    for decorator in definition.decorators:
        if not decorator.startswith(_TRANSPARENT):
            function = getattr(function, "__wrapped__", function)
    return (
        isinstance(function, FunctionType)
        and function.__globals__ is vars(module)
        and function.__code__.co_filename == module.__file__
        and definition.has_line(function.__code__.co_firstlineno)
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

    Returns the oldest release, of the package named first, that has all of its code. Raises
    Unsupported if there is none, or if what runs under a name is not what its source says.
    A class stands for all of its methods. A name in `wrappable` may have a wrapper around it.
    """
    common: dict[str, frozenset[Release]] = {}
    for name in names:
        module, _, wanted = name.partition(":")
        package = module.partition(".")[0]
        common[package] = common.get(package, _releases(name)) & _releases(name)
        if not common[package]:
            raise Unsupported(
                f"no known {package} has this {module}.{wanted} with the code around it"
            )
        definitions = _definitions(module)
        for qualname in (wanted, *definitions[wanted].members) if wanted in definitions else ():
            _record(sys.modules[module], qualname, definitions[qualname], name in wrappable)
    return min(next(iter(common.values()), [()]))


def qualified(upstream: Mapping[str, Iterable[str]]) -> list[str]:
    """Return "module:name" for each name of each module."""
    return [f"{module}:{name}" for module, names in upstream.items() for name in names]


class KnownCode:
    """Upstream code that fastfx stands in for even while the switch is off."""

    def __init__(self, upstream: Mapping[str, Iterable[str]], wrappable: Container[str] = ()):
        self._names, self._wrappable = qualified(upstream), wrappable
        self._recognised = False

    def holds(self) -> bool:
        """Tell whether the code has ever been recognised.

        A failure is not remembered: its cause may be a patch that is there only for a while.
        """
        if not self._recognised:
            with contextlib.suppress(Unsupported):
                recognise(self._names, self._wrappable)
                self._recognised = True
        return self._recognised

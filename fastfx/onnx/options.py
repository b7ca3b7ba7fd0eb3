"""The options that `fold`, `simplify` and their file forms share."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

from fastfx.errors import FastfxError


@dataclass(frozen=True)
class OnnxOptions:
    """What to change in a model's interface, and what to leave unfolded.

    Attributes:
        input_shapes: Sizes to fix, by input name. None or a negative size leaves a dimension open.
            A named dimension that is fixed here is fixed everywhere. "" names the only input.
        dims: Sizes to fix, by the dimension's name.
        outputs: The values that become the model's outputs. All that they do not need goes.
        constant_initializers: Fold the initializers that are also inputs, and drop those inputs.
        size_limit: The bytes that one constant may add. With None, the file must not grow.
        skip: The operator types, node names or output names of nodes that stay as they are.
        strip_metadata: Drop each node's doc string and metadata, such as its stack trace.
    """

    input_shapes: Mapping[str, Sequence[int | None]]
    dims: Mapping[str, int]
    outputs: Sequence[str] | None
    constant_initializers: bool
    size_limit: float | None
    skip: Collection[str]
    strip_metadata: bool

    @property
    def named_nodes(self) -> frozenset[str]:
        """The names by which options refer to nodes, which the reader must therefore keep."""
        return frozenset((*self.skip, *(self.outputs or ())))

    @property
    def changes_interface(self) -> bool:
        """Whether the model's inputs or outputs are to be declared anew."""
        return bool(self.input_shapes or self.dims or self.outputs)

    @staticmethod
    def of(
        *,
        input_shapes: Mapping[str, Sequence[int | None]] | None = None,
        dims: Mapping[str, int] | None = None,
        outputs: Iterable[str] | None = None,
        constant_initializers: bool = False,
        size_limit: float | None = None,
        skip: Iterable[str] | None = None,
        strip_metadata: bool = False,
        **unknown: Any,
    ) -> OnnxOptions:
        """Check the options that a caller gave, and fill in the others."""
        if unknown:
            known = ", ".join(field.name for field in fields(OnnxOptions))
            raise TypeError(f"there is no option {next(iter(unknown))!r}; there are {known}")
        for name, size in (dims or {}).items():
            if not _is_size(size) or size < 0:
                raise FastfxError(f"dimension {name!r} needs a size of 0 or more, not {size!r}")
        if size_limit is not None and not (isinstance(size_limit, Real) and size_limit >= 0):
            raise FastfxError(f"the size limit must be a number of bytes, not {size_limit!r}")
        if outputs is not None and not (outputs := _names("outputs", outputs)):
            raise FastfxError("a model needs an output, and `outputs` names none")
        return OnnxOptions(
            input_shapes={name: _shape(name, s) for name, s in (input_shapes or {}).items()},
            dims={name: int(size) for name, size in (dims or {}).items()},
            outputs=outputs,
            constant_initializers=bool(constant_initializers),
            size_limit=size_limit,
            skip=frozenset(_names("skip", skip or ())),
            strip_metadata=bool(strip_metadata),
        )


def _is_size(value: object) -> bool:
    return isinstance(value, Integral) and int(value) < 2**63


def _shape(name: str, shape: Any) -> tuple[int | None, ...]:
    if not isinstance(shape, Iterable) or not all(s is None or _is_size(s) for s in shape):
        raise FastfxError(f"the shape for input {name!r} must hold integers or None: {shape!r}")
    return tuple(None if size is None or size < 0 else int(size) for size in shape)


def _names(option: str, given: Any) -> tuple[str, ...]:
    """Return a name, or several, as a tuple without repeats."""
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"{option} takes names, not {given!r}")
    return tuple(dict.fromkeys(names))

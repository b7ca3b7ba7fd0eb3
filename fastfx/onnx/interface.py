"""Change what a model takes and gives: fix its inputs' dimensions, and choose its outputs."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Mapping, Sequence
from functools import cache

from fastfx.errors import FastfxError
from fastfx.ir.node import Node
from fastfx.onnx.model.model import Model, Port, Scope
from fastfx.onnx.model.operators import Operator
from fastfx.onnx.model.tensor import StoredTensor
from fastfx.onnx.model.value_types import TensorType, with_dims

_NAMES_SHOWN = 8


def fix_dimensions(
    model: Model, shapes: Mapping[str, Sequence[int | None]], dims: Mapping[str, int]
) -> None:
    """Set the sizes of some inputs, and of every dimension that has one of the names so fixed."""
    inputs = {port.label: port for port in model.main.inputs.values() if port.info}
    _require_names("named dimension", dims, _dimension_names(inputs.values()))
    required = [name for name, port in inputs.items() if port.default is None]
    if "" in shapes and len(required) != 1:
        raise FastfxError(f"a shape needs the name of one of its inputs: {', '.join(required)}")
    _require_names("input", [name for name in shapes if name], inputs)
    sizes = dict(dims)
    for name, shape in shapes.items():
        _fix_input(inputs[name or required[0]], shape, sizes)
    if sizes:
        _substitute(model, sizes)
    for port in inputs.values() if shapes or dims else ():
        _check_default(port)


def _dimension_names(ports: Collection[Port]) -> list[str]:
    types = filter(None, (TensorType.read(port.info or b"") for port in ports))
    dims = (dim for declared in types for dim in declared.dims or ())
    return list(dict.fromkeys(dim for dim in dims if isinstance(dim, str)))


def _require_names(kind: str, wanted: Collection[str], known: Collection[str]) -> None:
    for name in wanted:
        if name not in known:
            if not known:
                advice = "it has none at all"
            elif len(known) <= _NAMES_SHOWN:
                advice = f"its {kind}s are {', '.join(known)}"
            else:
                closest = difflib.get_close_matches(name, known, 3, 0)
                advice = f"the closest are {', '.join(closest)}"
            raise FastfxError(f"it has no {kind} {name!r}; {advice}")


def _fix_input(port: Port, shape: Sequence[int | None], sizes: dict[str, int]) -> None:
    """Set an input's dimensions, and add those that had a name to `sizes`."""
    name, declared = port.label, TensorType.read(port.info or b"")
    if declared is None:
        raise FastfxError(f"input {name!r} is not a tensor, so it has no shape to fix")
    if declared.dims is not None and len(declared.dims) != len(shape):
        raise FastfxError(f"input {name!r} has {len(declared.dims)} dimensions, not {len(shape)}")
    for axis, (old, new) in enumerate(zip(declared.dims or (), shape, strict=False)):
        if new is None:
            continue
        if isinstance(old, str) and sizes.setdefault(old, new) != new:
            raise FastfxError(
                f"dimension {old!r} cannot be both {sizes[old]} and, in input {name!r}, {new}"
            )
        if isinstance(old, int) and old != new:
            raise FastfxError(f"dimension {axis} of input {name!r} is {old}, not {new}")
    port.info = with_dims(port.info or b"", tuple(shape))


def _substitute(model: Model, sizes: Mapping[str, int]) -> None:
    """Replace names by sizes in all declared types, except in functions: they serve any size."""

    @cache
    def fixed(info: bytes) -> bytes:
        declared = TensorType.read(info)
        if declared is None or not any(dim in sizes for dim in declared.dims or ()):
            return info
        dims = declared.dims or ()
        return with_dims(info, tuple(sizes.get(d) if isinstance(d, str) else None for d in dims))

    for scope in model.scopes():
        if scope.root() is model.main:
            scope.value_info = {name: fixed(info) for name, info in scope.value_info.items()}
            for port in (*scope.inputs.values(), *scope.outputs):
                port.info = port.info and fixed(port.info)


def _check_default(port: Port) -> None:
    declared = TensorType.read(port.info or b"")
    if isinstance(port.default, StoredTensor) and declared and declared.dims is not None:
        pairs = zip(declared.dims, port.default.dims, strict=False)
        if any(isinstance(dim, int) and dim != size for dim, size in pairs):
            shape = list(port.default.dims)
            raise FastfxError(f"input {port.label!r} has an initializer of another shape, {shape}")


def select_outputs(model: Model, names: Sequence[str]) -> list[str]:
    """Make some values of the main graph its outputs, and erase all that they do not need.

    Returns the names of the inputs that went, since only the erased nodes read them.
    """
    main, origins = model.main, model.origins
    found = {
        origin.name.decode(errors="replace"): (Port(origin.name, _declaration(model, node)), node)
        for node, origin in origins.items()
        if origin.scope is main and origin.name
    }
    outputs = zip(main.outputs, main.end.args, strict=False)
    found |= {port.label: (port, node) for port, node in outputs}
    _require_names("value", names, found)

    was_used = [node for node in main.inputs if node.users]
    pinned = main.end.args[len(main.outputs) :]
    main.outputs = [found[name][0] for name in names]
    main.end.args = (*(found[name][1] for name in names), *pinned)
    _erase_unused(model)
    dropped = [node for node in was_used if not node.users]
    for node in dropped:
        model.graph.erase_node(node)
    return [main.inputs.pop(node).label for node in dropped]


def _declaration(model: Model, node: Node) -> bytes:
    port = model.main.inputs.get(node)
    return (port and port.info) or model.main.value_info.get(model.origins[node].name, b"")


def _erase_unused(model: Model) -> None:
    """Erase the main graph's unused nodes, whatever they do, and their subgraphs."""
    gone: set[Scope] = set()
    for node in reversed([node for node in model.graph.nodes if node.op != "output"]):
        scope = model.origins[node].scope
        if scope in gone or (scope is model.main and node.op != "placeholder" and not node.users):
            if type(node.target) is Operator:
                gone.update(node.target.scopes)
            model.graph.erase_node(node)


def unmatched_names_note(model: Model, names: Collection[str]) -> list[str]:
    """Say which of the names to skip belong to no node: they may be misspelt."""
    calls = [node for node in model.graph.nodes if type(node.target) is Operator] if names else []
    matched = [node for node in calls if model.is_named(node, names)]
    unmatched = [n for n in sorted(names) if not any(model.is_named(m, (n,)) for m in matched)]
    return [f"there is no node to skip for {', '.join(map(repr, unmatched))}"] if unmatched else []


def default_inputs_note(model: Model, rewrites: bool) -> list[str]:
    """Say how many initializers are also inputs, and name the option if it would change a node."""
    defaults = {node for node, port in model.main.inputs.items() if port.info and port.default}
    if not defaults:
        return []
    note = f"initializers that are also inputs are not constant: {len(defaults):,}"
    users = {user for node in defaults for user in node.users if type(user.target) is Operator}
    would_fold = any(
        all(value in defaults or value.op == "get_attr" for value in user.all_input_nodes)
        for user in users
    )
    return [f"{note}; try --constant-initializers" if would_fold or (users and rewrites) else note]

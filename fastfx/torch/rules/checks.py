"""What export adds and no rule may remove: assertions on metadata, and `detach_` of literals."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from fastfx.analysis.python_effects import words
from fastfx.torch.rules.examples import Examples
from fastfx.torch.rules.operators import aten, name_of
from fastfx.torch.rules.sizes import are_equal

_ASSERTION = "_assert_tensor_metadata"
_PARAMETERS = ("a", "size", "stride", "dtype", "device", "layout")
# These fail, or convert, unless their result has the dtype of its example.
_FIXES_DTYPE = words("""addmm conv1d conv2d conv3d convolution embedding linear matmul mm to
    _to_copy""")


def is_proved(node: Any, examples: Examples) -> bool:
    """Tell whether a node asserts only what the example of its value says already."""
    if name_of(node) != _ASSERTION:
        return False
    asserted = dict(zip(_PARAMETERS, node.args, strict=False), **node.kwargs)
    example, size = examples.of(asserted["a"]), asserted.get("size")
    if not isinstance(example, Tensor) or asserted.get("stride") is not None:
        return False
    if size is not None and not (
        all(type(n) is int for n in size) and are_equal(size, example.shape)
    ):
        return False
    return all(asserted.get(name) in (None, getattr(example, name)) for name in _PARAMETERS[3:])


def remove_redundant_checks(language: Any) -> bool:
    """Erase the assertions that no input can fail, and tell whether there were any.

    One stays where it is the first to see the dtype of an input.
    """
    certain: set[Any] = set()
    redundant = []
    for node in language.graph.nodes:
        inputs = node.all_input_nodes
        if not node.op.startswith("call"):
            is_certain = language.is_constant(node) or language.type_of(node) is None
        elif not node.users and is_proved(node, language.examples):
            if inputs[0] in certain and not language.is_pinned(node):
                redundant.append(node)
            certain.add(inputs[0])
            continue
        elif language.type_of(node) is None and name_of(node) in ("sym_size", "item"):
            is_certain = True
        else:
            is_certain = (any if name_of(node) in _FIXES_DTYPE else all)(
                each in certain for each in inputs
            )
        if is_certain or (
            name_of(node) in ("to", "_to_copy") and "dtype" in language.arguments(node)
        ):
            certain.add(node)
    for node in redundant:
        language.graph.erase_node(node)
    return bool(redundant)


def remove_idle_detaches(language: Any) -> bool:
    """Erase the `detach_` after each `torch.tensor(...)`, and tell whether there was any.

    The literal has no gradient to lose, but a call in place keeps it from being a constant.
    """
    calls = language.graph.find_nodes(op="call_function", target=aten.detach_.default)
    idle = [
        call
        for call in calls
        if call.args[0].target is aten.lift_fresh_copy.default
        and len(call.args[0].users) == 1
        and not getattr(language.type_of(call.args[0]), "requires_grad", True)
        and not language.is_pinned(call)
    ]
    for call in idle:
        call.replace_all_uses_with(call.args[0])
        language.graph.erase_node(call)
    return bool(idle)

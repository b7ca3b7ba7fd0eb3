"""Rules that remove calls which change nothing, and join views."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from fastfx.rewrite import ANY, Rule, Value, either
from fastfx.torch.rules import layouts
from fastfx.torch.rules.operators import name_of

# A constant that is larger is not read to see whether it is all ones or zeros.
_LARGEST_NEUTRAL = 1 << 20
_VIEWS = """view reshape _unsafe_view view_as reshape_as flatten squeeze expand expand_as
    broadcast_to slice narrow"""
_REORDERS = "permute transpose t"


def any_call(op: Any, names: str, x: Any, label: str | None = None) -> Any:
    """Match a call of one of some operators on `x`, whatever its other arguments are."""
    return either(*(getattr(op, name)(x, **ANY, _outputs=[label]) for name in names.split()))


def reshape_of(op: Any, x: Any, label: str | None = None) -> Any:
    """Match a reshape of `x`. A view as another dtype is none."""
    view = op.view(x, [*ANY], _outputs=[label])
    return either(view, any_call(op, "reshape _unsafe_view", x, label))


def _on(names: str) -> Callable[..., Any]:
    return lambda op, x: any_call(op, names, x)


def _input(x: Value) -> Value:
    return x


def _is_left_to_fold(op: Any) -> bool:
    """Tell whether an exact run must leave a call on weights alone to the fold.

    Under `no_grad` a weight may require gradients where its copy does not, and that picks kernels.
    """
    return bool(op.exact and op.root.is_constant and not op.language.is_edge)


def _keeps_type(op: Any, x: Any) -> bool:
    """Tell whether the result is proved to have the dtype, device and shape of `x`."""
    if not isinstance(x, Value) or not op.language.is_specialized(op.root.node):
        return False
    if _is_left_to_fold(op):
        return False
    before, after = x.type, op.root.type
    if before is None or after is None or before.layout is not after.layout:
        return False
    if before.is_conj() or before.is_neg():  # A copy resolves these.
        return False
    return (before.dtype, before.device, x.shape) == (after.dtype, after.device, op.root.shape)


def _is_plain_copy(op: Any, x: Any) -> bool:
    """Tell whether a new tensor with the values of `x` is as good as `x` itself."""
    if not _keeps_type(op, x):
        return False
    if op.language.is_edge or layouts.is_dense(x.node, op.language.dialect):
        return layouts.have_same_strides(x.type, op.root.type)
    return _any_strides_do(op)


def _any_strides_do(op: Any) -> bool:
    """Tell whether the result may get other strides. They change the order of later sums."""
    return not op.exact and not layouts.strides_matter(op.root.node)


def _converts_nothing(op: Any, x: Value) -> bool:
    root = op.root
    if not _keeps_type(op, x) or not layouts.have_same_strides(x.type, root.type):
        return False
    arguments = op.language.arguments(root.node)
    if arguments.get("pin_memory"):
        return False
    name, layout = name_of(root.node), arguments.get("memory_format")
    if name == "contiguous" or layout not in (None, torch.preserve_format):
        return op.language.is_edge or layouts.has_certain_strides(x.node)
    return (name in ("to", "type_as") and not arguments.get("copy")) or _is_plain_copy(op, x)


def _dropout(op: Any, x: Any) -> Any:
    names = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
    return either(*(getattr(op, name)(x, ANY, False) for name in names))


def _changes_no_size(op: Any, x: Value) -> bool:
    if name_of(op.root.node) == "squeeze":  # Export takes a size that varies never to be 1.
        return _keeps_type(op, x) and all(type(size) is int for size in x.shape or ())
    return _keeps_type(op, x)


def _is_filled(constant: Any, number: int) -> bool:
    """Tell whether a literal or a small constant holds only one number. -0.0 is not 0."""
    if isinstance(constant, Value):
        if not constant.is_constant or constant.type is None:
            return False
        size = constant.type.numel()
        constant = constant.constant if type(size) is int and size <= _LARGEST_NEUTRAL else None
    elif isinstance(constant, int | float):
        constant = torch.tensor(constant, dtype=torch.float64)
    if not isinstance(constant, torch.Tensor) or constant.is_complex():
        return False
    return bool((constant == number).all() and not constant.signbit().any())


def _neutral(number: int) -> Callable[..., bool]:
    def condition(op: Any, x: Any, c: Any) -> bool:
        if op.root.is_constant:  # The fold computes it.
            return False
        # A complex product mixes the parts, so that infinity times one has a NaN.
        return _is_filled(c, number) and _is_plain_copy(op, x) and not x.dtype.is_complex

    return condition


def _round_trip_is_lossless(op: Any, x: Value, wide: Value) -> bool:
    if not _keeps_type(op, x) or not x.dtype.is_floating_point or wide.type is None:
        return False
    holds_all = wide.dtype.is_floating_point and wide.dtype.itemsize > max(x.dtype.itemsize, 2)
    strides_stay = layouts.have_same_strides(x.type, op.root.type)
    return (
        holds_all and strides_stay and wide.type.device == x.type.device and _is_plain_copy(op, x)
    )


def _reshapes(op: Any, x: Any, shape: Any) -> Any:
    others = any_call(op, "flatten unflatten squeeze unsqueeze", x, "inner")
    inner = either(reshape_of(op, x, "inner"), others)
    return either(op.view(inner, [*shape]), op.reshape(inner, shape), op._unsafe_view(inner, shape))


def _one_reshape(op: Any, x: Value, inner: Value, shape: Any) -> Any:
    if _is_left_to_fold(op):
        return None
    if name_of(inner.node) not in ("reshape", "flatten"):
        return (op.reshape if name_of(op.root.node) == "reshape" else op.view)(x, shape)
    # Where the inner call copied, the joined one may give a view with other strides.
    joined = op.reshape(x, shape)
    if x.type is not None and layouts.has_certain_strides(x.node) and layouts.is_contiguous(x.type):
        return joined
    is_hidden = not layouts.is_returned(op.root.node, op.language.dialect)
    return joined if is_hidden and _any_strides_do(op) else None


def _order(op: Any, reordered: Value) -> list[int] | None:
    """Return the permutation that a call applies, or None if that is not known."""
    arguments, rank = op.language.arguments(reordered.node), reordered.rank
    dims = arguments.get("dims", [arguments.get("dim0", 0), arguments.get("dim1", -1)])
    rank = len(dims) if "dims" in arguments else rank
    if not rank or not all(type(dim) is int for dim in dims):
        return None
    if "dims" in arguments:
        return [dim % rank for dim in dims]
    order, (first, second) = list(range(rank)), dims
    order[first], order[second] = order[second], order[first]
    return order


def _one_permute(op: Any, x: Value, inner: Value | None) -> Any:
    order = _order(op, op.root)
    if order is not None and inner is not None:
        earlier = _order(op, inner)
        order = earlier and [earlier[dim] for dim in order]
    if order is None:
        return None
    return x if order == sorted(order) else inner and op.permute(x, order)


def _reorders(op: Any, x: Any) -> Any:
    return any_call(op, _REORDERS, either(any_call(op, _REORDERS, x, "inner"), x))


RULES = [
    Rule(_dropout, _input, name="eval_dropout", exact=True),
    Rule(
        lambda op, x: op.native_dropout(x, ANY, False)[0],
        _input,
        _is_plain_copy,
        name="eval_native_dropout",
        exact=True,
    ),
    Rule(lambda op, x: op.alias(x), _input, name="alias", exact=True),
    Rule(
        _on("to type_as _to_copy clone contiguous"),
        _input,
        _converts_nothing,
        name="same_type",
        exact=True,
    ),
    Rule(_on(_VIEWS), _input, _changes_no_size, name="same_shape", exact=True),
    Rule(
        lambda op, x, pads: either(op.constant_pad_nd(x, pads, ANY), op.pad(x, pads, value=ANY)),
        _input,
        lambda op, x, pads: all(pad == 0 for pad in pads) and _is_plain_copy(op, x),
        name="zero_padding",
        exact=True,
    ),
    Rule(
        lambda op, x: either(op.cat([x], ANY), op.repeat(x, ANY)),
        _input,
        lambda op, x: _keeps_type(op, x) and layouts.has_certain_strides(x.node),
        name="single_cat",
        exact=True,
    ),
    Rule(_reshapes, _one_reshape, name="reshape_chain", exact=True, shared=True),
    Rule(_reorders, _one_permute, name="permute_chain", exact=True, shared=True),
    Rule(
        lambda op, x, c: either(op.mul(x, c), op.div(x, c), op.pow(x, c)),
        _input,
        _neutral(1),
        name="times_one",
        exact=True,
    ),
    Rule(lambda op, x, c: op.sub(x, c), _input, _neutral(0), name="minus_zero", exact=True),
    # -0.0 + 0.0 is 0.0.
    Rule(lambda op, x, c: op.add(x, c), _input, _neutral(0), name="plus_zero"),
    Rule(
        lambda op, x: op.neg(op.neg(x)), _input, _is_plain_copy, name="double_negation", exact=True
    ),
    Rule(
        lambda op, x: any_call(op, "to _to_copy", any_call(op, "to _to_copy", x, "wide")),
        _input,
        _round_trip_is_lossless,
        name="round_trip",
        exact=True,
        shared=True,
    ),
]

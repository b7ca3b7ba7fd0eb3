"""Rules that merge low-rank adapters, as peft writes them, into their base layers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fastfx.rewrite import Rule, either
from fastfx.torch.rules.layers import Layer, layer
from fastfx.torch.rules.no_ops import any_call, reshape_of

_RESHAPES = ("base_rows", "early_rows", "rows", "narrow_rows")
_CONVERSIONS = ("widened", "base_widened")


def _maybe(pattern: Callable[..., Any], op: Any, inner: Any, label: str) -> Any:
    return either(inner, pattern(op, inner, label))


def _conversion(op: Any, x: Any, label: str) -> Any:
    return any_call(op, "to _to_copy", x, label)


def _base(op: Any, x: Any) -> Any:
    return layer(op, _maybe(reshape_of, op, x, "base_rows"), "base")


def _adapter(op: Any, x: Any, scaling: Any) -> Any:
    """Match `lora_B(lora_A(x)) * scaling`, which may compute in a wider dtype than the base."""
    widened = either(x, _conversion(op, _maybe(reshape_of, op, x, "early_rows"), "widened"))
    down = layer(op, _maybe(reshape_of, op, widened, "rows"), "down")
    up = layer(op, _maybe(reshape_of, op, down, "narrow_rows"), "up")
    return either(up, op.mul(up, scaling))


def _lora(op: Any, x: Any, scaling: Any) -> Any:
    return op.add(_maybe(_conversion, op, _base(op, x), "base_widened"), _adapter(op, x, scaling))


def _dora(op: Any, x: Any, scaling: Any, growth: Any, bias: Any) -> Any:
    """DoRA also adds `(base - bias) * growth`. Other rules put its magnitude into `lora_B`."""
    base = _base(op, x)
    grown = op.mul(either(base, op.sub(base, bias)), growth)
    return op.add(base, op.add(grown, _adapter(op, x, scaling)))


def _merge(op: Any, scaling: Any, **match: Any) -> Any:
    base, down, up = (Layer.of(op, match, label) for label in ("base", "down", "up"))
    if not (base and down and up and _is_adapter(base, down, up) and _keeps_rows(base, up, match)):
        return None
    if scaling is not None:
        if (factor := up.per_channel(scaling)) is None:
            return None
        up.scale(factor)
    if "growth" in match and not _grow(base, match["growth"], match["bias"]):
        return None
    base.update(op.mm(up.matrix(), down.matrix()))
    if up.bias is not None:
        base.shift(base.widened(up.bias))
    merged, dtype = base.emit(), op.root.dtype
    return merged if dtype in (None, base.dtype) else op._to_copy(merged, dtype=dtype)


def _is_adapter(base: Layer, down: Layer, up: Layer) -> bool:
    """Tell whether `up(down(x))` is what `base` would give with another weight."""
    layers = (base, down, up)
    if any(each.groups != 1 or each.is_transposed for each in layers) or down.bias is not None:
        return False
    if (base.name == "embedding") != (down.name == "embedding") or up.name == "embedding":
        return False
    if (base.features, base.channels, down.channels) != (down.features, up.channels, up.features):
        return False
    if base.shape[2:] != down.shape[2:] or up.shape[2:] != (1,) * base.spatial:
        return False
    options = [("stride", 1), ("padding", 0), ("dilation", 1)]
    is_pointwise = all(up.option(name, n) == [n] * up.spatial for name, n in options[:2])
    return is_pointwise and all(base.option(*each) == down.option(*each) for each in options)


def _keeps_rows(base: Layer, up: Layer, match: dict[str, Any]) -> bool:
    """Tell whether the reshapes and conversions around the layers leave each row as it is."""
    for conversion in filter(None, map(match.get, _CONVERSIONS)):
        dtype = conversion.dtype
        if dtype is None or not dtype.is_floating_point or dtype.itemsize < base.dtype.itemsize:
            return False
        if conversion.type.device != base.device:
            return False
    # A reshape keeps the order of rows, and each product insists on their length.
    if any(map(match.get, _RESHAPES)) and (base.spatial or base.result.type is None):
        return False
    return base.result.type is None or base.result.shape == up.result.shape


def _grow(base: Layer, growth: Any, bias: Any) -> bool:
    """Add `(result - bias) * growth` to a layer's result, if both are per channel."""
    factor, offset = base.per_channel(growth), 0 if bias is None else base.per_channel(bias)
    if factor is None or offset is None:
        return False
    base.scale(factor + 1)
    if bias is not None:
        base.shift(-(offset * factor))
    return True


# Several layers, or several adapters of one, may read the same reshape or conversion.
_INPUTS = ("base_rows", "early_rows", "widened", "rows")
RULES = [
    Rule(_lora, _merge, name="lora", shared=_INPUTS),
    Rule(_dora, _merge, name="dora", shared=_INPUTS),
]

"""What dispatcher operators do: their schemas and tags, and what those leave out."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket

from fastfx.analysis.dialect import ALL, CHECK, UNKNOWN, Effect
from fastfx.analysis.python_effects import words
from fastfx.passes.fold.quantization import DEQUANTIZES
from fastfx.torch.dialect.effects.specs import (
    NEEDS_GRAD,
    EffectSpec,
    Parameter,
    any_of,
    on_input,
    refine,
    union,
)

OUT = Effect(aliases=("out",), writes=("out",))
RETURNS_ANY_INPUT = Effect(aliases=ALL)
GROWS = Effect(grows=True)
UNINITIALIZED = Effect(unfoldable="its memory is uninitialized")
IDENTITY_BOUND = Effect(unfoldable="it reads more of a tensor than its value")
GRAD_MODE_BOUND = Effect(unfoldable="its kernel, and so its last bits, depend on the grad mode")

REPEATING = words("expand broadcast_to repeat tile outer ger kron one_hot diag diag_embed")

# Namespaces whose operators are functions of their arguments, unless tagged otherwise.
_TRANSPARENT = {"aten", "prims", "quantized_decomposed", "dim_order_ops"}
# A schema says which arguments a custom operator changes, but not what else its code does.
_CUSTOM = Effect(stays=True, random=True, unfoldable="a custom operator is not known to be pure")


def each(names: str, effect: Effect) -> dict[str, Effect]:
    return dict.fromkeys(names.split(), effect)


_UNDECLARED = {
    **each(
        """dropout feature_dropout alpha_dropout feature_alpha_dropout native_dropout type_as
        to_dense _to_dense _unsafe_view unsafe_split unsafe_chunk unsafe_split_with_sizes lift
        data conj_physical sum_to_size to_sparse to_sparse_csr to_sparse_csc to_sparse_bsr
        to_sparse_bsc to_mkldnn _saturate_weight_to_fp16 _cast_Byte _cast_Char _cast_Double
        _cast_Float _cast_Half _cast_Int _cast_Long _cast_Short _autocast_to_full_precision
        _autocast_to_reduced_precision convert_element_type device_put diff
        _grad_sum_to_size _pack_padded_sequence quantize_per_tensor_dynamic""",
        on_input(),
    ),
    **each(
        """atleast_1d atleast_2d atleast_3d broadcast_tensors meshgrid align_tensors set
        sparse_coo_tensor sparse_compressed_tensor sparse_csr_tensor sparse_csc_tensor
        sparse_bsr_tensor sparse_bsc_tensor _sparse_coo_tensor_with_dims_and_tensors histogramdd
        cartesian_prod flatten_dense_tensors unflatten_dense_tensors""",
        RETURNS_ANY_INPUT,
    ),
    **each("nonzero", Effect(container=True)),
    **each("set_ set_data", Effect(aliases=ALL, writes=ALL)),
    **each(
        """empty empty_like empty_strided empty_permuted empty_quantized new_empty _empty_dim_order
        new_empty_strided _empty_affine_quantized _empty_per_channel_affine_quantized""",
        UNINITIALIZED,
    ),
    **each("resize resize_as", union(UNINITIALIZED, on_input())),  # The methods give views.
    # Given weights and a single observation, it zeroes its input.
    "cov": Effect(writes=on_input().aliases),
    **each(
        """as_strided as_strided_copy as_strided_scatter is_leaf output_nr _version
        retains_grad is_inference is_pinned""",
        IDENTITY_BOUND,
    ),
    "requires_grad_": NEEDS_GRAD,
    **each("lstm mkldnn_rnn_layer", GRAD_MODE_BOUND),
    **dict.fromkeys(REPEATING, GROWS),
    **each("_backward retain_grad record_stream from_file _print _make_dep_token", UNKNOWN),
    "is_set_to": UNKNOWN,  # It tells equal values apart, so they must not be merged.
}
_CHECKS = ("_assert", "_functional_assert", "sym_constrain_range", "_linalg_check", "_validate")


@cache
def overload_rule(overload: OpOverload) -> EffectSpec:
    schema = overload._schema
    name = schema.name.partition("::")[2]
    parameters = _parameters(schema)
    effect = union(_declared(schema, parameters), OUT)
    if overload.namespace not in _TRANSPARENT:
        return union(effect, _CUSTOM)
    if name.startswith(_CHECKS):
        return CHECK
    if not schema.returns and not schema.is_mutable:
        return UNKNOWN
    for undeclared in _undeclared(name, overload.tags, parameters):
        effect = union(effect, undeclared)
    # Nothing holds a composite to its schema, and only the public ones have been surveyed.
    if (name.startswith("_") or name.endswith("_backward")) and _is_composite(overload):
        effect = union(effect, RETURNS_ANY_INPUT)
    if name.endswith(("_no_training", "_no_update", "_functional")):
        return effect
    if name == "einsum":
        return any_of([effect, einsum_rule])
    return refine(effect, parameters)


@cache
def packet_rule(packet: OpOverloadPacket) -> EffectSpec:
    """Cover every overload that a call with tensors could resolve to."""
    overloads = [getattr(packet, name) for name in packet.overloads()]
    # The others are TorchScript's operators on lists and strings, which share these names.
    on_tensors = [overload for overload in overloads if _takes_tensors(overload)]
    if not on_tensors:
        return UNKNOWN
    rule = any_of(map(overload_rule, on_tensors))
    several = [overload._schema for overload in on_tensors if _returns_several(overload._schema)]
    if not several or len(several) == len(on_tensors) or not isinstance(rule, Effect):
        return rule
    # `max(x)` and `where(mask, x, y)` give one tensor, unlike `max(x, 0)` and `where(mask)`.
    single = replace(rule, container=False)
    return lambda node: rule if any(_could_take(schema, node) for schema in several) else single


def dispatcher_operator(target: Any) -> Any:
    """Return the operator behind one of ExecuTorch's edge operators, and other targets as is."""
    is_edge = type(target).__module__ == "executorch.exir.dialects.edge._ops"
    return target._op if is_edge else target


def named_rule(name: str) -> EffectSpec:
    """Return the rule of the ATen operator behind the function or method called `name`."""
    packet = getattr(torch.ops.aten, name, None)
    return packet_rule(packet) if isinstance(packet, OpOverloadPacket) else UNKNOWN


def einsum_rule(node: Any) -> Effect:
    """Return the effect of `einsum`, which with one operand may return a view of it."""
    equation = node.args[0] if node.args else None
    return OUT if isinstance(equation, str) and "," in equation else RETURNS_ANY_INPUT


def _takes_tensors(overload: OpOverload) -> bool:
    return torch._C._dispatch_has_kernel(overload.name())


def _is_composite(overload: OpOverload) -> bool:
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return _takes_tensors(overload) and overload.has_kernel_for_dispatch_key(key)


def _parameters(schema: torch.FunctionSchema) -> dict[str, Parameter]:
    return {
        argument.name: Parameter(
            argument.name, None if argument.kwarg_only else position, argument.default_value
        )
        for position, argument in enumerate(schema.arguments)
    }


def _declared(schema: torch.FunctionSchema, parameters: dict[str, Parameter]) -> Effect:
    aliases: list[int | str] = []
    writes: list[int | str] = []
    for argument in schema.arguments:
        if argument.alias_info is not None:
            aliases += parameters[argument.name].slots
            if argument.alias_info.is_write:
                writes += parameters[argument.name].slots
    return Effect(aliases=tuple(aliases), writes=tuple(writes), container=_returns_several(schema))


def _returns_several(schema: torch.FunctionSchema) -> bool:
    returns = [result.type for result in schema.returns]
    return len(returns) > 1 or any(isinstance(kind, torch.ListType) for kind in returns)


def _could_take(schema: torch.FunctionSchema, node: Any) -> bool:
    required = sum(not (a.has_default_value() or a.is_out) for a in schema.arguments)
    return required <= len(node.args) + len(node.kwargs) and len(node.args) <= len(schema.arguments)


def _undeclared(name: str, tags: list[torch.Tag], parameters: dict[str, Parameter]) -> list[Effect]:
    effects = [_UNDECLARED[name]] if name in _UNDECLARED else []
    if torch.Tag.nondeterministic_seeded in tags or "generator" in parameters:
        effects.append(Effect(random=True))
    if "pin_memory" in parameters or (torch.Tag.pointwise in tags and "other" in parameters):
        effects.append(GROWS)
    if name.startswith("dequantize"):
        effects += [DEQUANTIZES, on_input()]
    return effects

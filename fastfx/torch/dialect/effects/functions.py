"""What the functions and tensor methods of PyTorch's Python API do."""

from __future__ import annotations

import inspect
import operator
from functools import cache
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.nn import functional

from fastfx.analysis.dialect import ALL, CHECK, IN_PLACE, PURE, RANDOM, UNKNOWN, VIEW, Effect, Mode
from fastfx.analysis.python_effects import python_effect, words
from fastfx.torch.dialect.effects.operators import (
    IDENTITY_BOUND,
    OUT,
    RETURNS_ANY_INPUT,
    UNINITIALIZED,
    dispatcher_operator,
    each,
    einsum_rule,
    named_rule,
    overload_rule,
    packet_rule,
)
from fastfx.torch.dialect.effects.specs import (
    EffectSpec,
    Parameter,
    any_of,
    on_input,
    refine,
    union,
)
from fastfx.torch.fx.modules import package_of

METADATA = frozenset(
    ["shape", "ndim", "dtype", "device", "layout", "is_cuda", "is_cpu", "itemsize", "nbytes"]
)
# A tensor's own, then the fields of results such as those of `max`, `svd` and `qr`.
VIEW_ATTRIBUTES = words("""T mT H mH data real imag
    values indices U S V Vh Q R L P eigenvalues eigenvectors logabsdet solution""")
_OTHER_ATTRIBUTE = union(IDENTITY_BOUND, Effect(aliases=ALL, container=True))

_SEVERAL = Effect(container=True)
_ENTERS = Effect(stays=True, mode=Mode.ENTER)
_EXITS = Effect(stays=True, mode=Mode.EXIT)
_SWITCHES = Effect(stays=True, mode=Mode.SWITCH)
_BINDINGS = {"torch", *(f"torch._C._{part}" for part in ("nn", "linalg", "fft", "special"))}


def _extent_rule(node: Any) -> Effect:
    """Return the effect of `size` or `stride`, which give one number if given a dimension."""
    return PURE if len(node.args) + len(node.kwargs) > 1 else _SEVERAL


_METHODS: dict[str, EffectSpec] = {
    **each(
        """bfloat16 bool byte cdouble cfloat char double float half int long short type cpu cuda
        xpu to_sparse_coo""",
        VIEW,
    ),
    **each("dim numel element_size ndimension nelement __rdiv__ __len__", PURE),
    **each("tolist unique", _SEVERAL),
    **dict.fromkeys(["size", "stride"], _extent_rule),
    "new": union(UNINITIALIZED, RETURNS_ANY_INPUT),
    "new_tensor": refine(PURE, {"pin_memory": Parameter("pin_memory")}),
    "__idiv__": IN_PLACE,
    "__enter__": union(UNKNOWN, _ENTERS),
    "__exit__": union(UNKNOWN, _EXITS),
}

# What differs from a pure call with a new result, in torch.functional and torch.nn.functional.
_PYTHON_FUNCTIONS = {
    **each(
        "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout",
        union(RANDOM, on_input()),
    ),
    **each(
        """rrelu gumbel_softmax fractional_max_pool2d fractional_max_pool3d
        fractional_max_pool2d_with_indices fractional_max_pool3d_with_indices
        multi_head_attention_forward""",
        union(RANDOM, _SEVERAL),
    ),
    **each(
        "atleast_1d atleast_2d atleast_3d broadcast_tensors cartesian_prod meshgrid split",
        union(RETURNS_ANY_INPUT, _SEVERAL),
    ),
    **each("unique unique_consecutive lu unravel_index broadcast_shapes", _SEVERAL),
    **{name: _SEVERAL for name in vars(functional) if name.startswith(("max_p", "adaptive_max_p"))},
    "local_response_norm": on_input(),
    **each(
        "triplet_margin_with_distance_loss handle_torch_function boolean_dispatch",
        UNKNOWN,
    ),
    "assert_int_or_pair": CHECK,
}


def _attribute_rule(node: Any) -> Effect:
    name = node.args[1] if len(node.args) == 2 else None
    if not isinstance(name, str):
        return _OTHER_ATTRIBUTE
    return PURE if name in METADATA else VIEW if name in VIEW_ATTRIBUTES else _OTHER_ATTRIBUTE


def end_of_scope(result: Any, *_: Any) -> Any:
    """Stand for the call of a nested graph whose nodes have joined the caller's: see `scopes`."""
    return result


# As if it wrote to the result, so that no stored constant leaves the nested graph.
_ENDS_SCOPE = Effect(
    aliases=(0,), writes=(0,), stays=True, container=True, unfoldable="it calls a nested graph"
)

_FUNCTIONS: dict[Any, EffectSpec] = {
    end_of_scope: _ENDS_SCOPE,
    getattr: _attribute_rule,
    torch.einsum: einsum_rule,
    torch.tensor: _METHODS["new_tensor"],
    torch.as_tensor: RETURNS_ANY_INPUT,
    torch.asarray: any_of([RETURNS_ANY_INPUT, _METHODS["new_tensor"]]),
    torch.Size: PURE,
    torch.device: PURE,
    torch.numel: PURE,
    torch.is_tensor: PURE,
    **dict.fromkeys([torch.sym_int, torch.sym_float, torch.sym_not, torch.sym_sum], PURE),
    **dict.fromkeys([torch.sym_max, torch.sym_min, torch.sym_ite], RETURNS_ANY_INPUT),
    **dict.fromkeys([torch._assert, torch._check, torch._check_value], CHECK),
    torch._C._set_grad_enabled: _SWITCHES,
    torch.amp._enter_autocast: _ENTERS,
    torch.amp._exit_autocast: _EXITS,
    torch.autograd.grad_mode._enter_inference_mode: _ENTERS,
    torch.autograd.grad_mode._exit_inference_mode: _EXITS,
}


def function_rule(target: Any) -> EffectSpec:
    """Return the rule of any `call_function` target but a higher-order operator."""
    target = dispatcher_operator(target)
    if isinstance(target, OpOverload):
        return overload_rule(target)
    if isinstance(target, OpOverloadPacket):
        return packet_rule(target)
    if isinstance(target, MethodDescriptorType | WrapperDescriptorType):
        is_tensors = target.__objclass__ is torch._C.TensorBase
        return method_rule(target.__name__) if is_tensors else UNKNOWN
    if not isinstance(target, BuiltinFunctionType | FunctionType | type):
        return UNKNOWN
    return python_effect(target) or _FUNCTIONS.get(target) or _torch_function_rule(target)


def method_rule(name: str) -> EffectSpec:
    """Return the rule of a `call_method` target, taking the receiver for a tensor."""
    if name in _METHODS:
        return _METHODS[name]
    if not hasattr(torch.Tensor, name):
        return UNKNOWN
    if name.startswith("__"):
        reflected = getattr(operator, "__" + name[3:], None) if name[2] == "r" else None
        return python_effect(getattr(operator, name, reflected)) or UNKNOWN
    return named_rule(name)


def _torch_function_rule(function: Any) -> EffectSpec:
    module, name = function.__module__ or "", function.__name__
    if package_of(module) != "torch":
        return UNKNOWN
    if name.lstrip("_").startswith(("set_", "use_")) or name.endswith(("_enter", "_nesting")):
        # Settings such as the default dtype change what every later node computes.
        return union(UNKNOWN, _ENTERS)
    if isinstance(function, BuiltinFunctionType):
        return named_rule(name) if module in _BINDINGS else UNKNOWN
    # The check of identity tells the function from a user's wrapper that took its name.
    if getattr(torch.Tensor, name, None) is function:
        return method_rule(name)
    for namespace in (functional, torch.functional):
        if module == namespace.__name__ and vars(namespace).get(name) is function:
            return _python_function_rule(function)
    return UNKNOWN


@cache
def _python_function_rule(function: FunctionType) -> EffectSpec:
    if function.__name__.startswith("_") and function is not functional.threshold:
        return UNKNOWN
    parameters = {
        name: Parameter(name, None if p.kind is p.KEYWORD_ONLY else position, p.default)
        for position, (name, p) in enumerate(inspect.signature(function).parameters.items())
    }
    out = parameters["out"].slots if "out" in parameters else OUT.writes
    effect = union(_PYTHON_FUNCTIONS.get(function.__name__, PURE), Effect(aliases=out, writes=out))
    return refine(effect, parameters)

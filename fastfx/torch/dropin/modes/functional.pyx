"""FunctionalTensorMode's handler for ATen operators: unwrap, functionalize in C++, wrap again.

Custom operators, effects and operators that change a tensor's metadata go to PyTorch's handler.
"""

import torch
from torch import SymBool, SymFloat, SymInt, Tensor
from torch._library.simple_registry import singleton as registry
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import traceback as context
from torch.utils._python_dispatch import return_and_correct_aliasing

from fastfx.torch.dropin.fake import verification
from fastfx.torch.upstream.recognition import variant

from fastfx.torch.dropin.fake.cache cimport answer_directly
from fastfx.torch.dropin.fake.handlers cimport (
    DEEPEST_ARGUMENT,
    handle,
    holds_for_class,
    is_literal,
    is_verifying,
)
from fastfx.torch.dropin.fake.tensors cimport device_of, is_plain_fake
from fastfx.torch.dropin.modes.operators cimport OperatorTraits, traits_of
from fastfx.torch.dropin.modes.results cimport tracked
from fastfx.torch.dropin.tracing.operands cimport records_whole_stack
from fastfx.torch.upstream.originals cimport Guard, Original, original

cdef str MODULE = "torch._subclasses.functional_tensor:"
cdef Original DISPATCH = original(MODULE + "FunctionalTensorMode.__torch_dispatch__")
cdef Guard PLAIN_MODE = Guard(
    MODULE + "FunctionalTensorMode._can_decompose",
    MODULE + "FunctionalTensorMode._sync_view_replay_annotations",
)
cdef Guard PLAIN_CLASS = Guard(MODULE + "FunctionalTensor.__new__")

cdef object C = torch._C, aten = torch.ops.aten
cdef object PROXY = C._TorchDispatchModeKey.PROXY, FUNCTIONAL = C._TorchDispatchModeKey.FUNCTIONAL
cdef object FUNCTIONALIZE = C.DispatchKey.Functionalize
cdef object FUNCTIONALIZE_KEYS = C.DispatchKeySet(FUNCTIONALIZE)
cdef object EXTRA_KEYS = FunctionalTensor._extra_dispatch_keys
cdef object NOT_EXCLUDED = FUNCTIONALIZE_KEYS | EXTRA_KEYS
cdef object STRIDED = torch.strided, make_wrapper = Tensor._make_wrapper_subclass
cdef object is_functional = torch._is_functional_tensor, inside = torch._from_functional_tensor
cdef object reapply_views = torch._functionalize_enable_reapply_views
cdef object sync = torch._functionalize_sync
cdef bint WRAPPER_HAS_STORAGE_SIZE = variant(MODULE + "FunctionalTensor.__new__") >= (2, 15)
cdef frozenset LEAVES = frozenset(
    (SymInt, SymFloat, SymBool, Tensor, FakeTensor, torch.nn.Parameter, torch.device)
)
cdef frozenset SPECIAL_OPERATORS = frozenset([
    id(func)
    for func in (*FunctionalTensor.metadata_fns, aten.lift_fresh.default, aten.dropout.default)
])
cdef object ALIAS = aten.alias.default, DETACH = aten.detach.default
cdef object DEVICE = torch.ops.prim.device.default


def torch_dispatch(self, func, types, args=(), kwargs=None):
    return handle(dispatch, DISPATCH, self, func, types, args, kwargs)


cdef dispatch(mode, func, types, tuple args, object kwargs):
    cdef OperatorTraits traits = traits_of(func)
    cdef list wrappers = []
    proxy_mode = C._get_dispatch_mode(PROXY)
    if func is DEVICE and (device := answer_directly(func, args, kwargs)) is not NotImplemented:
        return device
    reason = obstacle(mode, proxy_mode, traits, types, args, kwargs, wrappers)
    if reason is not None:
        return DISPATCH.because(reason)(mode, func, types, args, dict(kwargs))
    if (
        traits.is_composite()
        and mode._can_decompose(func, args, kwargs)
        and C._dispatch_has_kernel(traits.name)
    ):
        with mode:
            result = func.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
    inner_args = unwrap(args)
    inner_kwargs = {name: unwrap(value) for name, value in kwargs.items()}
    included = C._dispatch_tls_local_include_set() | FUNCTIONALIZE_KEYS
    excluded = C._dispatch_tls_local_exclude_set() - NOT_EXCLUDED
    with C._ForceDispatchKeyGuard(included, excluded):
        reapplied = reapply_views(True)
        try:
            if proxy_mode is not None:
                synchronize(proxy_mode.tracer, wrappers)
            result = wrap(mode, func, func._op_dk(FUNCTIONALIZE, *inner_args, **inner_kwargs))
        finally:
            reapply_views(reapplied)
    if traits.has_aliases and holds_wrapper(result):
        return return_and_correct_aliasing(func, args, kwargs, result)
    return result


cdef str obstacle(
    mode, proxy_mode, OperatorTraits traits, types, tuple args, dict kwargs, list wrappers
):
    """Why PyTorch's handler must take a call, or None. Collects the FunctionalTensor arguments."""
    func = traits.func
    if not traits.is_builtin or traits.is_inplace_view or id(func) in SPECIAL_OPERATORS:
        return traits.name
    entry = registry._data.get(traits.name)
    if entry is not None and entry.effect.effect is not None:
        return "an operator with effects"
    if not PLAIN_MODE.holds(mode) or (
        proxy_mode is not None and records_whole_stack(proxy_mode.tracer)
    ):
        return "the mode is patched, or whole stacks are recorded"
    for cls in types:
        if cls is not FunctionalTensor and cls is not FakeTensor and cls is not Tensor:
            return "a tensor subclass"
    if not (find_wrappers(args, wrappers, 0) and find_wrappers(kwargs.values(), wrappers, 0)):
        return "an unusual argument"
    if (func is ALIAS or func is DETACH) and wrappers:
        if getattr(inside(wrappers[0].elem), "dispatch_keys", None) is not None:
            return "a fake tensor with dispatch keys of its own"
    if C._get_dispatch_mode(FUNCTIONAL) is not None or (
        C._dispatch_tls_is_dispatch_key_included(FUNCTIONALIZE)
        and not C._dispatch_tls_is_dispatch_key_excluded(FUNCTIONALIZE)
    ):
        return "functionalization is on already"
    return None


cdef bint find_wrappers(values, list wrappers, int depth) except -1:
    for value in values:
        cls = type(value)
        if cls is FunctionalTensor:
            wrappers.append(value)
        elif cls is list or cls is tuple:
            if depth >= DEEPEST_ARGUMENT or not find_wrappers(value, wrappers, depth + 1):
                return False
        elif not is_literal(cls) and cls not in LEAVES:
            return False
    return True


cdef unwrap(value):
    cls = type(value)
    if cls is list or cls is tuple:
        items = [unwrap(item) for item in value]
        return items if cls is list else tuple(items)
    return value.elem if cls is FunctionalTensor else value


cdef synchronize(tracer, list wrappers):
    """Replay stale views of the arguments, as nodes that take after the views' first nodes."""
    for wrapper in wrappers:
        tensor = inside(wrapper.elem)
        entry = tracked(tracer, tensor)
        if entry is None:
            if tensor.requires_grad:
                raise RuntimeError(f"cannot find {tensor} in tensor_tracker")
            continue
        outer, context.current_replay_node = context.current_replay_node, entry.proxy.node
        try:
            sync(wrapper.elem)
        finally:
            context.current_replay_node = outer


cdef wrap(mode, func, value):
    cls = type(value)
    if cls is list or cls is tuple:
        items = [wrap(mode, func, item) for item in value]
        return items if cls is list else tuple(items)
    if cls is FunctionalTensor:
        raise AssertionError("x must not be a FunctionalTensor in wrap()")
    if not (isinstance(value, Tensor) and is_functional(value)):
        return value
    fake = inside(value)
    if (
        not is_plain_fake(fake)
        or torch.is_inference_mode_enabled()
        or not holds_for_class(PLAIN_CLASS, FunctionalTensor)
    ):
        return FunctionalTensor(value, mode)
    wrapper = make_wrapper(
        FunctionalTensor,
        value.shape,
        value.stride(),
        value.storage_offset(),
        None,
        value.dtype,
        STRIDED,
        device_of(fake),
        False,
        value.requires_grad,
        None,
        False,
        False,
        EXTRA_KEYS & C._dispatch_keys(value),
        value.untyped_storage().size() if WRAPPER_HAS_STORAGE_SIZE else None,
    )
    C._set_throw_on_mutable_data_ptr(wrapper)
    wrapper.elem = value
    if is_verifying():
        verification.check_wrapper(func, wrapper, mode)
    return wrapper


cdef bint holds_wrapper(result) except -1:
    if type(result) is not list and type(result) is not tuple:
        return type(result) is FunctionalTensor
    for item in result:
        if holds_wrapper(item):
            return True
    return False

"""The key under which FakeTensorMode caches a call.

It equals PyTorch's key item for item, so there is one cache: a call hits with the switch on exactly
when it would with the switch off. That matters, since a hit's result is not quite a miss's.
"""

import torch
from torch import SymInt, _ops
from torch._prims_common import suggest_memory_format
from torch._subclasses import fake_tensor as upstream
from torch._subclasses._fake_tensor_utils import _InputBackref, _PySymInputStub
from torch._subclasses.fake_tensor import FakeTensor, TensorMetadata, _DispatchCacheKey
from torch.fx.experimental.sym_node import SymNode

from fastfx.torch.upstream.recognition import variant

cimport cython

from fastfx.torch.dropin.fake.handlers cimport DEEPEST_ARGUMENT, in_function_mode, is_literal
from fastfx.torch.dropin.fake.tensors cimport device_of, is_plain_fake
from fastfx.torch.upstream.originals cimport Guard, Original, original

cdef enum:
    REMEMBERED_LAYOUTS = 4096

cdef str MODULE = "torch._subclasses.fake_tensor:"
cdef Original CACHE_KEY = original(MODULE + "FakeTensorMode._cache_key")
cdef Original METADATA = original(MODULE + "extract_tensor_metadata")
cdef Guard PLAIN_KEYS = Guard(
    MODULE + "FakeTensorMode._prep_args_for_hash", MODULE + "FakeTensorMode.is_our_fake"
)

cdef object C = torch._C, PROXY = C._TorchDispatchModeKey.PROXY
cdef object STRIDED = torch.strided, CONTIGUOUS = torch.contiguous_format
cdef object Size = torch.Size, Device = torch.device
cdef object default_dtype = torch.get_default_dtype, default_device = C._get_default_device
cdef object is_inference_mode_enabled = torch.is_inference_mode_enabled
# The mode answers these before it looks at its cache.
cdef frozenset UNCACHED = frozenset(
    map(id, (*upstream._DISPATCH_META_HANDLERS, *upstream._DISPATCH_HANDLE_DIRECTLY))
)
cdef tuple LENGTHS = tuple([f"length_{length}" for length in range(64)])
cdef tuple NOT_SPARSE = (False, None, None, None)  # is_sparse, is_coalesced and two dimensions
cdef dict MEMORY_FORMATS = {}
# Before 2.14, PyTorch asks for a memory format even where it drops the answer, which adds guards.
cdef bint GUARDS_ON_FORMAT = variant(METADATA.name) < (2, 14)


def cache_key(self, state, func, args, kwargs):
    """Make the key of a call that PyTorch is about to compute, and note its symbols in `state`."""
    cdef CacheKey key
    if (
        type(args) is tuple
        and type(kwargs) is dict
        and PLAIN_KEYS.holds(self)
        and not (state.sym_node_lookup or self.in_kernel_invocation or in_function_mode())
    ):
        key = key_of(self, func, args, kwargs)
        if key.obstacle is None and (key.symbols is None or state.shape_env is not None):
            state.sym_node_lookup.update(key.symbols or ())
            for position in state.sym_node_lookup.values():
                state.known_symbols.update(key.items[position].value.node.expr.free_symbols)
            return _DispatchCacheKey(tuple(key.items))
    return CACHE_KEY.because("unusual arguments")(self, state, func, args, kwargs)


def extract_tensor_metadata(t):
    if in_function_mode() or not is_plain_fake(t):
        return METADATA.because("not a plain fake tensor")(t)
    shape, stride = t.shape, t.stride()
    return TensorMetadata(
        t.dtype,
        shape,
        stride,
        device_of(t),
        STRIDED,
        memory_format(t, shape, stride),
        t.storage_offset(),
        t.untyped_storage().nbytes(),
        t.requires_grad,
        False,
        t.is_conj(),
        t.is_neg(),
        t.is_inference(),
        *NOT_SPARSE,
    )


cdef current_proxy_mode():
    """The proxy mode that is tracing, before or after autograd, or None."""
    mode = C._get_dispatch_mode(PROXY)
    return pre_dispatch_modes()[0] if mode is None else mode


cdef list pre_dispatch_modes():
    """The slots for a proxy mode and a functional mode that are active before autograd."""
    return _ops._mode_stack_state_for_pre_dispatch._ModeStackStateForPreDispatch__infra_modes


cdef CacheKey key_of(mode, func, tuple args, dict kwargs):
    cdef CacheKey key = CacheKey.__new__(CacheKey)
    key.mode = mode
    key.add_call(func, args, kwargs)
    return key


@cython.final
cdef class CacheKey:
    """The items of a key. Each `add_` method returns False once the call proves to have none."""

    cdef bint add_call(self, func, tuple args, dict kwargs) except -1:
        if id(func) in UNCACHED:
            return self.refuse("a query of metadata")
        shape_env = self.mode.shape_env
        self.items = [
            func,
            default_dtype(),
            default_device(),
            is_inference_mode_enabled(),
            None if shape_env is None else shape_env.settings,
            current_proxy_mode() is not None,
        ]
        if args and not self.add_sequence(args, 0):
            return False
        if kwargs:
            self.items += (dict, length_of(kwargs))
            for name in kwargs:
                self.items += (str, name)
            for value in kwargs.values():
                if not self.add_value(value, 0):
                    return False
        return True

    cdef bint add_sequence(self, values, int depth) except -1:
        cdef list items = self.items
        items.append(type(values))
        items.append(length_of(values))
        for value in values:
            if type(value) is int:
                items.append(int)
                items.append(value)
            elif not self.add_value(value, depth):
                return False
        return True

    cdef bint add_value(self, value, int depth) except -1:
        cls = type(value)
        if cls is FakeTensor:
            return self.add_tensor(value)
        if is_literal(cls) or (cls is Device and needs_no_index(value)):
            self.items.append(cls)
            self.items.append(value)
            return True
        if (cls is list or cls is tuple or cls is Size) and depth < DEEPEST_ARGUMENT:
            return self.add_sequence(value, depth + 1)
        if cls is SymInt:
            return self.add_size(value)
        return self.refuse(f"an argument of type {cls.__name__}")

    cdef bint add_tensor(self, fake) except -1:
        if fake.fake_mode is not self.mode:
            return self.refuse("a fake tensor of another mode")
        if fake.constant is not None:
            return self.refuse("a constant")
        if not is_plain_fake(fake):
            return self.refuse("a tensor that is not dense")
        cdef list items = self.items
        shape, stride = fake.shape, fake.stride()
        items.append(fake.dtype)
        if not (self.add_sequence(shape, 0) and self.add_sequence(stride, 0)):
            return False
        items.append(fake._fake_device)
        items.append(STRIDED)
        items.append(memory_format(fake, shape, stride))
        if not (
            self.add_size(fake.storage_offset()) and self.add_size(fake.untyped_storage().nbytes())
        ):
            return False
        items += (fake.requires_grad, False, fake.is_conj(), fake.is_neg(), fake.is_inference())
        items += NOT_SPARSE
        return True

    cdef bint add_size(self, size) except -1:
        if type(size) is int:
            self.items.append(size)
            return True
        node = size.node
        if type(node) is not SymNode:
            return self.refuse("a nested int")
        if self.symbols is None:
            self.symbols = {}
        position = len(self.items)
        first = self.symbols.setdefault(id(node), position)
        self.items.append(_PySymInputStub(size) if first == position else _InputBackref(first))
        return True

    cdef bint refuse(self, str obstacle) except -1:
        self.obstacle = obstacle
        return False


cdef inline length_of(values):
    cdef Py_ssize_t length = len(values)
    return LENGTHS[length] if length < len(LENGTHS) else f"length_{length}"


cdef bint needs_no_index(device) except -1:
    """Whether a device means the same whichever accelerator is the current one."""
    return device.index is not None or device.type in ("cpu", "meta")


cdef memory_format(fake, shape, stride):
    """The format that a tensor's strides suggest, if it is contiguous in that format."""
    cdef bint may_be_channels_last = 4 <= len(shape) <= 5
    if fake._has_symbolic_sizes_strides:
        if GUARDS_ON_FORMAT and may_be_channels_last:
            suggest_memory_format(fake)
        return None
    if not may_be_channels_last:
        return CONTIGUOUS if fake.is_contiguous() else None
    layout = (shape, stride)
    found = MEMORY_FORMATS.get(layout, layout)
    if found is layout:
        if len(MEMORY_FORMATS) >= REMEMBERED_LAYOUTS:
            MEMORY_FORMATS.clear()
        found = suggest_memory_format(fake)
        found = MEMORY_FORMATS[layout] = found if fake.is_contiguous(memory_format=found) else None
    return found

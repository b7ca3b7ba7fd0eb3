"""Making a call's results from what the fake tensors' cache has stored about them."""

import torch
from torch._subclasses._fake_tensor_utils import _DeconstructedSymNode

from fastfx.torch.upstream.recognition import variant

from fastfx.torch.dropin.fake.handlers cimport in_function_mode
from fastfx.torch.dropin.fake.keys cimport current_proxy_mode
from fastfx.torch.dropin.fake.tensors cimport can_make_fakes, in_kernel, make_fake
from fastfx.torch.upstream.originals cimport Original, original

cdef Original OUTPUT = original(
    "torch._subclasses.fake_tensor:FakeTensorMode._get_output_tensor_from_cache_entry"
)
cdef object C = torch._C, Key = C.DispatchKey, META = torch.device("meta")
cdef object empty_strided = torch.empty_strided, STRIDED = torch.strided
cdef object PYTHON_KEYS = (
    C.DispatchKeySet(Key.Python)
    .add(Key.PythonTLSSnapshot)
    .add(Key.PythonDispatcher)
    .add(Key.PreDispatch)
)
cdef bint ALLOCATES_VIEWS = variant(OUTPUT.name) < (2, 15)
cdef bint VIEWS_BY_AS_STRIDED = variant(OUTPUT.name) >= (2, 16)


def output_tensor(self, state, entry, key, *call):
    """Stand in for PyTorch's method, by which it also tries out each new entry."""
    args = call[-1]  # Before 2.15, the operator comes first.
    if (
        entry.metadata is not None
        and type(args) is tuple
        and not in_function_mode()
        and can_make_fakes(self)
        and can_make_output(self, entry, key, state.cache_on_shape_env())
    ):
        return make_output(self, entry, key, args)
    return OUTPUT.because("symbolic sizes, or no new tensor")(self, state, entry, key, *call)


cdef bint can_make_output(mode, info, key, bint has_symbols) except -1:
    """Whether a result has plain sizes, or is a symbolic view that PyTorch is slow to make.

    Before 2.15 it allocates such a view in full, only to point it at its base's storage.
    """
    metadata = info.metadata
    if metadata is None:
        return True
    if metadata.layout is not STRIDED:
        return False
    if not is_symbolic(metadata):
        # A view is checked against its base's storage, which adds guards if that is symbolic.
        return info.view_idx is None or not has_symbols
    if not ALLOCATES_VIEWS or info.view_idx is None:
        return False
    if mode.shape_env is None or current_proxy_mode() is not None:
        return False
    for size in (*metadata.shape, *metadata.stride, metadata.storage_offset):
        if type(size) is not int:
            stored = size.value
            node = stored if type(stored) is _DeconstructedSymNode else key.key[stored].value.node
            if node._hint is None:
                return False
    return True


cdef bint is_symbolic(metadata) except -1:
    for sizes in (metadata.shape, metadata.stride):
        for size in sizes:
            if type(size) is not int:
                return True
    return type(metadata.storage_offset) is not int


cdef make_output(mode, info, key, tuple args):
    """Make one result of a hit, for which `can_make_output` holds."""
    if info.inplace_idx is not None:
        return args[info.inplace_idx]
    metadata = info.metadata
    if metadata is None:
        return info.constant_value
    base = None if info.view_idx is None else args[info.view_idx]
    shape, stride, offset = metadata.shape, metadata.stride, metadata.storage_offset
    dtype, requires_grad = metadata.dtype, metadata.requires_grad
    cdef bint is_conj = metadata.is_conj, is_neg = metadata.is_neg, inherits_bits = False
    if base is not None and is_symbolic(metadata):
        shape_env = mode.shape_env
        shape, stride = resolved(shape, key, shape_env), resolved(stride, key, shape_env)
        offset = resolved((offset,), key, shape_env)[0]
        with shape_env.suppress_guards():
            meta = in_kernel(mode, view_of_storage, (base, dtype, shape, stride, offset))
    else:
        # With plain sizes the kernels in C++ will do, where PyTorch may go through Python's.
        with C._ExcludeDispatchKeyGuard(PYTHON_KEYS):
            if base is None:
                meta = empty_strided(shape, stride, dtype=dtype, device=META)
            elif VIEWS_BY_AS_STRIDED and dtype is base.dtype and not requires_grad:
                meta = in_kernel(mode, detached_view, (base, shape, stride, offset))
                inherits_bits = True
            else:
                meta = view_of_storage(base, dtype, shape, stride, offset)
    if is_conj or is_neg or inherits_bits:
        C._set_conj(meta, is_conj)
        C._set_neg(meta, is_neg)
    return make_fake(mode, meta, metadata.device, requires_grad)


cdef tuple resolved(sizes, key, shape_env):
    return tuple([size if type(size) is int else size.extract(key, shape_env) for size in sizes])


def detached_view(base, shape, stride, offset):
    return torch.as_strided(base.detach() if base.requires_grad else base, shape, stride, offset)


def view_of_storage(base, dtype, shape, stride, offset):
    meta = empty_strided((), (), dtype=dtype, device=META)
    meta.set_(base.untyped_storage(), offset, shape, stride)
    return meta

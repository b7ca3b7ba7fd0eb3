"""Tying a traced operator's results to their proxies, and describing them in the node's `meta`."""

from functools import partial
from weakref import getweakrefs

import torch
from torch import SymInt
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Proxy
from torch.fx.experimental import proxy_tensor as upstream
from torch.fx.passes.shape_prop import TensorMetadata
from torch.utils._thunk import Thunk
from torch.utils.weak import WeakIdKeyDictionary, WeakIdRef

from fastfx.torch.dropin.fake import verification

from fastfx.torch.dropin.fake.handlers cimport in_function_mode, is_verifying
from fastfx.torch.dropin.fake.tensors cimport can_make_fakes, is_plain_fake, snapshot, tracks_leaks
from fastfx.torch.upstream.logs cimport is_debugging
from fastfx.torch.upstream.originals cimport Guard, Original, original

cdef enum:
    REMEMBERED_LAYOUTS = 4096

cdef str MODULE = "torch.fx.experimental.proxy_tensor:"
cdef Original METADATA = original("torch.fx.passes.shape_prop:_extract_tensor_metadata")
cdef Guard PLAIN_TRACKING = Guard(
    MODULE + "track_tensor_tree",
    MODULE + "track_tensor",
    MODULE + "set_proxy_slot",
    MODULE + "set_meta",
    MODULE + "extract_val",
    MODULE + "snapshot_fake",
)

cdef object C = torch._C, FAKE = C._TorchDispatchModeKey.FAKE, aten = torch.ops.aten
cdef object CONTIGUOUS = torch.contiguous_format, LOG = upstream.log
cdef object ProxyTensor = upstream._ProxyTensor
cdef object is_tracker_frozen = upstream._is_proxy_tensor_update_tensor_tracker_disabled
cdef dict MEMORY_FORMATS = {}


cdef tracked(tracer, tensor):
    """A tensor's proxy and constant in `tracer.tensor_tracker`, or None."""
    tracker = tracer.tensor_tracker
    if type(tracker) is WeakIdKeyDictionary:
        # Its key is among the tensor's weak references. A new one would be compared in Python.
        for reference in getweakrefs(tensor):
            if type(reference) is WeakIdRef and reference.__callback__ is tracker._remove:
                return tracker.data.get(reference)
    return tracker.get(tensor)


cdef track_result(tracer, result, proxy):
    """Do as `track_tensor_tree` for a result that is no constant."""
    if tracking_obstacle(result, proxy) is None:
        track(tracer, result, proxy)
    else:
        upstream.track_tensor_tree(result, proxy, constant=None, tracer=tracer)


cdef str tracking_obstacle(result, proxy):
    """Why `track` cannot take a result, or None."""
    if type(proxy) is not Proxy:
        return "not one proxy"
    if not PLAIN_TRACKING.functions_hold() or is_debugging(LOG) or tracks_leaks():
        return "tracking is patched, logged or checked for leaks"
    for value in result if type(result) is tuple or type(result) is list else (result,):
        if value is not None and not (is_plain_fake(value) and can_make_fakes(value.fake_mode)):
            return f"a result of type {type(value).__name__}"
    return None


cdef track(tracer, result, proxy):
    """Track a fake tensor or a sequence of them, with no torch function mode active."""
    mode = C._get_dispatch_mode(FAKE)
    shape_env = None if mode is None else mode.shape_env
    if shape_env is not None and (
        shape_env.pending_fresh_unbacked_symbols or shape_env.ignorable_fresh_unbacked_symbols
    ):
        upstream._set_unbacked_bindings(result, proxy)
    if type(result) is FakeTensor:
        track_tensor(tracer, result, proxy)
    elif result is not None:
        values = [None if each is None else snapshot(each) for each in result]
        proxy.node.meta["val"] = values if type(result) is list else tuple(values)
        for index, each in enumerate(result):
            item = proxy[index]
            if each is not None:
                track_tensor(tracer, each, item)


cdef track_tensor(tracer, fake, proxy):
    cdef bint is_symbolic = fake._has_symbolic_sizes_strides
    if is_symbolic:
        track_sizes(tracer, fake, proxy)
    tracker = tracer.tensor_tracker
    if not is_tracker_frozen() or fake not in tracker:
        tracker[fake] = ProxyTensor(proxy, None)
    node = proxy.node
    meta = node.meta
    meta["val"] = value = snapshot(fake)
    if node.op == "placeholder":
        value.real_tensor = fake.real_tensor
    if is_symbolic:
        with upstream._enable_thunkify(proxy.tracer):
            meta["tensor_meta"] = METADATA.function(fake)
    else:
        meta["tensor_meta"] = static_metadata(fake)
    if is_verifying():
        verification.check_meta(node, fake, None if is_symbolic else METADATA.function(fake))


cdef track_sizes(tracer, fake, proxy):
    """Note how each symbolic size could be read from the tensor, should a later node need it."""
    for dim, size in enumerate(fake.shape):
        track_size(tracer, size, aten.sym_size.int, (proxy, dim))
    for dim, size in enumerate(fake.stride()):
        track_size(tracer, size, aten.sym_stride.int, (proxy, dim))
    track_size(tracer, fake.numel(), aten.sym_numel.default, (proxy,))
    track_size(tracer, fake.storage_offset(), aten.sym_storage_offset.default, (proxy,))


cdef track_size(tracer, size, reader, tuple args):
    if type(size) is SymInt and size not in tracer.symnode_tracker:
        upstream.set_proxy_slot(size, tracer, Thunk(partial(read_size, tracer, size, reader, args)))


def read_size(tracer, size, reader, args):
    return upstream.set_meta(tracer.create_proxy("call_function", reader, args, {}), size)


def extract_tensor_metadata(result, include_contiguity):
    if (
        include_contiguity is True
        and not in_function_mode()
        and is_plain_fake(result)
        and not result._has_symbolic_sizes_strides
    ):
        metadata = static_metadata(result)
        if is_verifying():
            theirs = METADATA.function(result)
            verification.require_same(METADATA.attribute, "tensor_meta", metadata, theirs)
        return metadata
    return METADATA.because("not a plain fake tensor")(result, include_contiguity)


cdef static_metadata(fake):
    shape, stride = fake.shape, fake.stride()
    if fake.is_contiguous():
        memory_format = CONTIGUOUS
    elif not 4 <= len(shape) <= 5:
        memory_format = None
    else:
        layout = (shape, stride)
        memory_format = MEMORY_FORMATS.get(layout, layout)
        if memory_format is layout:
            if len(MEMORY_FORMATS) >= REMEMBERED_LAYOUTS:
                MEMORY_FORMATS.clear()
            memory_format = MEMORY_FORMATS[layout] = METADATA.function(fake).memory_format
    fields = (shape, fake.dtype, fake.requires_grad, stride, memory_format, False, {})
    return tuple.__new__(TensorMetadata, fields)

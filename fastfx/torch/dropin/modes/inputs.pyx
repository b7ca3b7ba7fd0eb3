"""Tracking a graph's inputs, which make_fx does while its torch function modes are active.

Each read of a weight's metadata then passes through those modes, and the first counts it towards
`meta["torch_fn"]`. So PyTorch tracks one input of each layout, and the rest repeat its counts.
"""

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental import proxy_tensor as upstream

from fastfx.torch.dropin.fake.handlers cimport in_function_mode
from fastfx.torch.dropin.modes.functions cimport has_only_tracing_modes
from fastfx.torch.dropin.modes.results cimport track, tracking_obstacle
from fastfx.torch.upstream.originals cimport Original, original

cdef Original TRACK_TREE = original("torch.fx.experimental.proxy_tensor:track_tensor_tree")
cdef object DisableTorchFunction = torch._C.DisableTorchFunction


def track_tensor_tree(inner_res, proxy_res, *, constant, tracer):
    if constant is not None:
        reason = "a constant"
    elif not in_function_mode():
        reason = tracking_obstacle(inner_res, proxy_res)
        if reason is None:
            track(tracer, inner_res, proxy_res)
            return inner_res
    elif are_inputs(inner_res, proxy_res) and has_only_tracing_modes(tracer):
        track_inputs(tracer, inner_res, proxy_res)
        return inner_res
    else:
        reason = "under a torch function mode"
    return TRACK_TREE.because(reason)(inner_res, proxy_res, constant=constant, tracer=tracer)


cdef bint are_inputs(values, proxies) except -1:
    return type(values) is list and type(proxies) is list and len(values) == len(proxies)


cdef track_inputs(tracer, list values, list proxies):
    cdef dict counts = tracer.torch_fn_counts, reads = {}
    upstream._set_unbacked_bindings(values, proxies)
    for value, proxy in zip(values, proxies):
        with DisableTorchFunction():
            layout = layout_of(value, proxy)
            if layout in reads:
                track(tracer, value, proxy)
        if layout in reads:
            tracer.torch_fn_metadata, added = reads[layout]
            for function, count in added:
                counts[function] += count
            continue
        before = counts.copy()
        TRACK_TREE.because("the first input of a layout")(
            value, proxy, constant=None, tracer=tracer
        )
        if layout is not None:
            added = [(each, count - before.get(each, 0)) for each, count in counts.items()]
            reads[layout] = (tracer.torch_fn_metadata, added)


cdef layout_of(value, proxy):
    """All that decides which reads PyTorch makes to track a value. None if that is not known."""
    if type(value) is not FakeTensor or value._has_symbolic_sizes_strides:
        return None
    if tracking_obstacle(value, proxy) is not None:
        return None
    return value.shape, value.stride(), value.dtype, value._fake_device, proxy.node.op

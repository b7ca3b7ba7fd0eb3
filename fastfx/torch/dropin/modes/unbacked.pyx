"""Searches for unbacked symbols, which export and AOTAutograd make for every node in any graph."""

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental import symbolic_shapes as upstream

from fastfx.torch.dropin.fake import verification

from fastfx.torch.dropin.fake.handlers cimport is_verifying
from fastfx.torch.dropin.modes.functions cimport counts_calls
from fastfx.torch.upstream.originals cimport Original, original

cdef str MODULE = "torch.fx.experimental.symbolic_shapes:"
cdef Original FIND = original(MODULE + "_free_unbacked_symbols_with_path")
cdef Original RUN_NODE = original(MODULE + "PropagateUnbackedSymInts.run_node")
cdef object Propagation = upstream.PropagateUnbackedSymInts
cdef object TracingContext = torch._guards.TracingContext


def find_pending_symbols(a, path, real, shape_env, pending, simplify):
    if not pending and real is None and type(a) is FakeTensor and not counts_calls():
        if is_verifying():
            theirs = FIND.function(a, path, real, shape_env, pending, simplify)
            verification.require_same(FIND.attribute, "the symbols", {}, theirs)
        return {}
    return FIND.function(a, path, real, shape_env, pending, simplify)


def run_node(self, n):
    context = TracingContext.try_get()
    if context is None or context.fake_mode is None or n.meta.get("unbacked_bindings"):
        return RUN_NODE.because("no tracing context, or symbols to bind")(self, n)
    return super(Propagation, self).run_node(n)

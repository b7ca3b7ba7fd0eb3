"""The metadata of the nodes that Dynamo makes for calls.

PyTorch formats a stack trace for each node, and tokenizes each source file for a log message that
is rarely shown. Here each distinct stack is formatted once for a graph.
"""

import logging
import traceback
import weakref

from torch._dynamo import config, output_graph
from torch._dynamo.code_context import code_context
from torch._dynamo.output_graph import SubgraphTracer, uninteresting_files

cimport cython

from fastfx.torch.upstream.originals cimport Guard, Original, original

cdef Original CREATE_PROXY = original("torch._dynamo.output_graph:SubgraphTracer._create_proxy")
cdef str TRANSLATOR = "torch._dynamo.symbolic_convert:InstructionTranslatorBase."
cdef Guard FRAMES = Guard(
    TRANSLATOR + "frame_summary", TRANSLATOR + "is_co_filename_from_nn_modules"
)
cdef tuple STOCK_LAYERS = ("torch.nn.modules", "torch.ao.")
cdef object TRACES = weakref.WeakKeyDictionary()


@cython.final
cdef class StackTraces:
    """The stack traces of one graph, formatted, by the places that they go through."""

    cdef dict shown  # for each file, whether its frames are part of a trace
    cdef dict texts

    def __cinit__(self):
        self.shown, self.texts = {}, {}

    cdef bint shows(self, translator) except -1:
        filename = translator.f_code.co_filename
        answer = self.shown.get(filename)
        if answer is None:
            answer = self.shown[filename] = not (
                translator.is_co_filename_from_nn_modules() or filename in uninteresting_files()
            )
        return answer

    cdef str text(self, translator):
        cdef list frames = [], places = []
        while translator is not None:
            if self.shows(translator):
                code, positions = translator.f_code, translator.current_instruction.positions
                frames.append(translator)
                places.append((code.co_filename, code.co_name, translator.lineno, positions))
            translator = getattr(translator, "parent", None)
        key = tuple(places)
        text = self.texts.get(key)
        if text is None:
            summaries = [frame.frame_summary() for frame in reversed(frames)]
            text = self.texts[key] = "".join(traceback.StackSummary.from_list(summaries).format())
        return text


cdef str obstacle(tracer, kind, translator):
    """Why PyTorch has to make this proxy, or None."""
    if tracer.parent is not None:
        return "body of a higher-order operator"
    if kind != "call_function" and kind != "call_method":
        return "not a call"
    if "orig_graphmodule" in code_context.get_context(translator.f_code):
        return "retracing a GraphModule"
    if config.use_graph_deduplication or config.track_nodes_for_deduplication:
        return "deduplication"
    if output_graph.trace_call_log.isEnabledFor(logging.DEBUG):
        return "logging"
    if type(translator.nn_module_stack) is not dict or not FRAMES.holds_for_class_of(translator):
        return "overridden"
    return None


cdef object source_of(dict modules, target):
    """What `source_fn_stack` names for a call: the enclosing stock layer, or else the target."""
    if not modules:
        return target
    layer = next(reversed(modules.values()))[1]
    home = layer.__module__
    is_stock = home.startswith(STOCK_LAYERS) and not home.startswith("torch.nn.modules.container")
    return layer if is_stock else target


def create_proxy(
    self, kind, target, args, kwargs, name=None, type_expr=None, proxy_factory_fn=None
):
    translator = self.output_graph.current_tx
    reason = obstacle(self, kind, translator)
    arguments = kind, target, args, kwargs, name, type_expr, proxy_factory_fn
    if reason is not None:
        return CREATE_PROXY.because(reason)(self, *arguments)

    proxy = super(SubgraphTracer, self).create_proxy(*arguments)
    node, modules = proxy.node, translator.nn_module_stack
    meta = node.meta
    if modules:
        meta["nn_module_stack"] = modules.copy()
    meta["source_fn_stack"] = [*self.source_fn_stack, (node.name, source_of(modules, target))]
    if "stack_trace" not in meta:
        traces = TRACES.get(self)
        if traces is None:
            traces = TRACES[self] = StackTraces()
        node.stack_trace = (<StackTraces>traces).text(translator)
    return proxy

"""Interpreter's work between one operator and the next.

The methods that run a node (`call_function` and the others) stay PyTorch's, so that a warning from
the callee points where it always did. An ATen operator has a frame of its own for that, and is
called directly.
"""

from types import SimpleNamespace

from torch import fx
from torch._C import _fx_map_arg
from torch._ops import OpOverload
from torch.fx import config
from torch.fx import interpreter as upstream
from torch.fx import traceback as context

from cpython.exc cimport PyErr_CheckSignals
from cpython.object cimport PyObject

from fastfx.ir.arguments cimport is_scalar
from fastfx.ir.layout cimport Host, NodeBase, host_of_graph, is_whole, prefetch_ahead
from fastfx.ir.memory cimport begin_bulk, end_bulk
from fastfx.ir.positions cimport Positions, position_in
from fastfx.ir.uses cimport visit_inputs
from fastfx.torch.upstream.logs cimport is_debugging
from fastfx.torch.upstream.originals cimport Guard, Original, original

cdef object LOG = upstream.log
cdef object Node = fx.Node, CREATE = context.NodeSourceAction.CREATE
cdef object ImmutableDict = fx.immutable_collections.immutable_dict
cdef Original INIT = original("torch.fx.interpreter:Interpreter.__init__")
cdef Original RUN = original("torch.fx.interpreter:Interpreter.run")
cdef Original RUN_NODE = original("torch.fx.interpreter:Interpreter.run_node")
cdef Guard PLAIN_CALL = Guard("torch.fx.interpreter:Interpreter.call_function")
cdef Guard PLAIN_STEPS = Guard(
    "torch.fx.interpreter:Interpreter._set_current_node",
    "torch.fx.interpreter:Interpreter.fetch_args_kwargs_from_env",
    "torch.fx.interpreter:Interpreter.map_nodes_to_values",
    "torch.fx.traceback:set_current_meta",
)


def init(self, module, garbage_collect_values=True, graph=None):
    INIT.function(self, module, False, graph)
    self.garbage_collect_values = garbage_collect_values
    if garbage_collect_values:
        self.user_to_last_uses = last_uses(self.graph)


cdef int collect(Host host, found, node) except -1:
    (<list>found).append(node)
    return 0


cdef dict last_uses(graph):
    """For each node, the values that nothing after it reads."""
    cdef dict freed_after = {}
    cdef Positions seen = Positions()
    cdef Host host = host_of_graph(graph)
    cdef list found = []
    cdef bint bulk = begin_bulk()
    try:
        for node in reversed(graph.nodes):
            PyErr_CheckSignals()
            if host is not None and type(node) is host.node_type and is_whole(node):
                prefetch_ahead(host, <PyObject*>(<NodeBase>node)._prev, 0)
                visit_inputs(host, <NodeBase>node, collect, found)
            else:
                found += node._input_nodes
            values = None
            for value in found:
                if position_in(seen, value) < 0:
                    seen.append(value)
                    if values is None:
                        values = freed_after[node] = []
                    values.append(value)
            del found[:]
    finally:
        end_bulk(bulk)
    return freed_after


def run(self, *args, initial_env=None, enable_io_processing=True):
    if not config.disable_progress:
        return RUN.hand_over()(
            self, *args, initial_env=initial_env, enable_io_processing=enable_io_processing
        )
    self.env = {} if initial_env is None else initial_env
    self.args_iter = iter(self.graph.process_inputs(*args) if enable_io_processing else args)
    # Subclasses replace `env` and the rest as they go, so each is looked up when it is needed.
    cdef Host host = host_of_graph(self.graph)
    for node in self.graph.nodes:
        if host is not None and type(node) is host.node_type and is_whole(node):
            prefetch_ahead(host, <PyObject*>(<NodeBase>node)._next, 1)
        if node in self.env:
            continue
        try:
            self.env[node] = self.run_node(node)
        except Exception as error:
            explain(self, node, error)
        if self.garbage_collect_values:
            for value in self.user_to_last_uses.get(node, ()):
                del self.env[value]
        if node.op == "output":
            result = self.env[node]
            return self.graph.process_outputs(result) if enable_io_processing else result


cdef class Failure:
    """Raises an error again when called. Unlike a closure, it lets go of the error as it does."""

    cdef object error

    def __cinit__(self, error):
        self.error = error

    def __call__(self, node):
        error, self.error = self.error, None
        raise error


cdef explain(interpreter, node, error):
    """Raise a node's error with PyTorch's account of it, by replaying it in PyTorch's loop."""
    replay = SimpleNamespace(
        graph=SimpleNamespace(nodes=[node]),
        run_node=Failure(error),
        name=interpreter.name,
        module=interpreter.module,
        extra_traceback=interpreter.extra_traceback,
    )
    RUN.hand_over()(replay, enable_io_processing=False)


def run_node(self, n):
    if is_debugging(LOG) or not PLAIN_STEPS.holds(self):
        return RUN_NODE.hand_over()(self, n)
    if not (context.should_preserve_node_meta and n.meta):
        return evaluate(self, n)
    outer = context.current_meta
    try:
        context.current_meta = meta = n.meta.copy()
        pass_name = f"Interpreter_{self.__class__.__name__}"
        meta["from_node"] = [context.NodeSource(n, pass_name, CREATE)]
        return evaluate(self, n)
    finally:
        context.current_meta = outer


cdef evaluate(interpreter, node):
    env, args, kwargs = interpreter.env, node.args, node.kwargs
    cdef bint loaded = type(env) is dict and type(args) is tuple and type(kwargs) is ImmutableDict
    if loaded:
        try:
            args = tuple([load(env, argument) for argument in <tuple>args])
            if kwargs:
                kwargs = load(env, kwargs)
        except KeyError:
            loaded = False  # PyTorch's method has the words for it.
    if not loaded:
        RUN_NODE.hand_over()
        args, kwargs = interpreter.fetch_args_kwargs_from_env(node)
    op, target = node.op, node.target
    if type(target) is OpOverload and op == "call_function" and PLAIN_CALL.holds(interpreter):
        return target(*args, **kwargs) if kwargs else target(*args)
    return getattr(interpreter, op)(target, args, kwargs)


cdef inline load(env, argument):
    if type(argument) is Node:
        return (<dict>env)[argument]
    return argument if is_scalar(argument) else _fx_map_arg(argument, env.__getitem__)

"""Compiled methods for torch.fx.Graph. Each hands anything rare, and every error, to PyTorch's."""

from cpython.list cimport PyList_GET_ITEM
from cpython.object cimport PyObject, PyTypeObject

from fastfx.ir.copying cimport clone_nodes, copy_graph, copy_node
from fastfx.ir.dead_code cimport remove_unused
from fastfx.ir.edit cimport create_node as add_node, erase_node as remove_node, fits
from fastfx.ir.edit cimport find_nodes as search_index
from fastfx.ir.layout cimport (
    CALL_FUNCTION, ROOT, GraphState, Host, NodeBase, is_whole, opcode, prefetch_ahead,
)
from fastfx.ir.lint cimport lint as check_graph
from fastfx.ir.memory cimport prefetch
from fastfx.ir.targets cimport target_word
from fastfx.ir.uses cimport user_count
from fastfx.torch.upstream.originals cimport Guard, Original, original
from fastfx.torch.fx.host cimport torch_host

import copy
import inspect
import logging
import operator

import torch
from torch import fx

from fastfx.ir.layout import Unusual


cdef Host TORCH = torch_host()
cdef object NO_DEFAULT = inspect.Signature.empty
cdef object NOT_GIVEN = object()
cdef type InsertPoint = fx.graph._InsertPoint


cdef Original method(str name):
    return original(f"torch.fx.graph:Graph.{name}")


cdef Guard methods(str names):
    return Guard(*[f"torch.fx.graph:Graph.{name}" for name in names.split()])


cdef Original CREATE_NODE = method("create_node"), CALL_FUNCTION_ = method("call_function")
cdef Original CALL_METHOD = method("call_method"), CALL_MODULE = method("call_module")
cdef Original PLACEHOLDER = method("placeholder"), GET_ATTR = method("get_attr")
cdef Original OUTPUT = method("output"), ERASE_NODE = method("erase_node")
cdef Original BEFORE = method("inserting_before"), AFTER = method("inserting_after")
cdef Original FIND_NODES = method("find_nodes"), LINT = method("lint")
cdef Original NODE_COPY = method("node_copy"), GRAPH_COPY = method("graph_copy")
cdef Original DEEPCOPY = method("__deepcopy__"), DCE = method("eliminate_dead_code")
cdef Original TARGET_TO_STR = method("_target_to_str")

cdef Guard NAMING = methods("_target_to_str")
cdef Guard CREATING = methods("create_node _target_to_str")
cdef Guard COPYING = methods("create_node node_copy graph_copy")
cdef Guard ERASING = methods("erase_node")
cdef Guard PURITY = Guard("torch.fx.node:Node.is_impure", "torch._library.utils:is_impure")


cdef inline GraphState plain_state(graph):
    """Return a graph's state, or None if the graph is not as PyTorch made it."""
    try:
        return TORCH.state_of(graph)
    except Unusual:
        return None


cdef inline bint is_own_node(graph, node) noexcept:
    return type(node) is TORCH.node_type and is_whole(node) and (<NodeBase>node).graph is graph


# Creating nodes


cdef object create(Guard guard, graph, op, target, args, kwargs, name, type_expr):
    """Return None, having done nothing, if PyTorch should create this node."""
    if not (
        (args is None or type(args) is tuple)
        and (kwargs is None or type(kwargs) is dict or type(kwargs) is TORCH.dict_type)
        and (name is None or type(name) is str)
        and (type(target) is str or not isinstance(target, str))
        and fits(op, target)
        and guard.holds(graph)
    ):
        return None
    try:
        return add_node(TORCH.state_of(graph), op, target, args, kwargs, name, type_expr)
    except Unusual:
        return None


def create_node(self, op, target, args=None, kwargs=None, name=None, type_expr=None):
    node = create(NAMING, self, op, target, args, kwargs, name, type_expr)
    if node is None:
        return CREATE_NODE.hand_over()(self, op, target, args, kwargs, name, type_expr)
    return node


def call_function(self, the_function, args=None, kwargs=None, type_expr=None, name=None):
    node = create(CREATING, self, "call_function", the_function, args, kwargs, name, type_expr)
    if node is None:
        return CALL_FUNCTION_.hand_over()(self, the_function, args, kwargs, type_expr, name)
    return node


def call_method(self, method_name, args=None, kwargs=None, type_expr=None):
    node = create(CREATING, self, "call_method", method_name, args, kwargs, None, type_expr)
    if node is None:
        return CALL_METHOD.hand_over()(self, method_name, args, kwargs, type_expr)
    return node


def call_module(self, module_name, args=None, kwargs=None, type_expr=None):
    node = None
    if self.owning_module is None:  # with an owner, PyTorch looks the module up
        node = create(CREATING, self, "call_module", module_name, args, kwargs, None, type_expr)
    if node is None:
        return CALL_MODULE.hand_over()(self, module_name, args, kwargs, type_expr)
    return node


def get_attr(self, qualified_name, type_expr=None):
    node = None
    if self.owning_module is None:
        node = create(CREATING, self, "get_attr", qualified_name, None, None, None, type_expr)
    if node is None:
        return GET_ATTR.hand_over()(self, qualified_name, type_expr)
    return node


def placeholder(self, name, type_expr=None, default_value=NO_DEFAULT):
    args = () if default_value is NO_DEFAULT else (default_value,)
    node = create(CREATING, self, "placeholder", name, args, None, None, type_expr)
    if node is None:
        return PLACEHOLDER.hand_over()(self, name, type_expr, default_value)
    return node


def output(self, result, type_expr=None):
    node = create(CREATING, self, "output", "output", (result,), None, None, type_expr)
    if node is None:
        return OUTPUT.hand_over()(self, result, type_expr)
    return node


def target_to_str(self, target):
    text = target_word(target) if type(target) is str or callable(target) else None
    return TARGET_TO_STR.hand_over()(self, target) if text is None else text


cdef object insert_point(graph, NodeBase node, str side):
    # A rewrite is about to touch this node's neighbours. Wait for them all at once.
    for neighbour in (node._prev, node._next):
        prefetch(<char*><PyObject*>neighbour - 32)
        prefetch_ahead(TORCH, <PyObject*>neighbour, 1)
    place = getattr(node, side)
    point = (<PyTypeObject*>InsertPoint).tp_new(InsertPoint, <PyObject*>(), NULL)
    point.graph, point.orig_insert = graph, graph._insert
    graph._insert = place
    return point


def enter_insert_point(self):
    pass


def exit_insert_point(self, type, value, tb):
    self.graph._insert = self.orig_insert


def inserting_before(self, n=None):
    if not is_own_node(self, n):
        return BEFORE.hand_over()(self, n)
    return insert_point(self, <NodeBase>n, "prepend")


def inserting_after(self, n=None):
    if not is_own_node(self, n):
        return AFTER.hand_over()(self, n)
    return insert_point(self, <NodeBase>n, "append")


# Finding, checking and erasing


cdef void prefetch_surroundings(list nodes) noexcept:
    """Prefetch the arguments and neighbours of nodes, which callers go on to read."""
    cdef Py_ssize_t i, offset, count = min(len(nodes), 4096)  # more would not stay in the cache
    cdef PyObject* node
    for i in range(count):
        node = PyList_GET_ITEM(nodes, i)
        for offset in range(-32, 176, 48):  # from its __dict__ and collector's header on
            prefetch(<char*>node + offset)
    for i in range(count):
        prefetch_ahead(TORCH, PyList_GET_ITEM(nodes, i), 0)
        prefetch_ahead(TORCH, PyList_GET_ITEM(nodes, i), 1)


def find_nodes(self, *, op, target=None, sort=True):
    cdef GraphState state = plain_state(self)
    if state is None or target is None and opcode(op) == CALL_FUNCTION:
        return FIND_NODES.hand_over()(self, op=op, target=target, sort=sort)
    cdef list nodes = search_index(state.index, op, target)
    prefetch_surroundings(nodes)
    if sort:
        nodes.sort()
    return nodes


cdef inline bint is_erasable(graph, node) except -1:
    if not is_own_node(graph, node):
        return False
    cdef NodeBase typed = <NodeBase>node
    return not (
        typed._erased or typed._next is node or opcode(typed.op) == ROOT or user_count(TORCH, typed)
    )


def erase_node(self, to_erase):
    cdef GraphState state = plain_state(self)
    if state is None or not is_erasable(self, to_erase):
        return ERASE_NODE.hand_over()(self, to_erase)
    remove_node(state, <NodeBase>to_erase)


def lint(self):
    try:
        check_graph(TORCH.state_of(self), torch.nn.Module)
        return None
    except Exception:
        pass  # PyTorch finds the fault again, and words it
    return LINT.hand_over()(self)


def eliminate_dead_code(self, is_impure_node=None):
    if plain_state(self) is None or fx.graph.log.isEnabledFor(logging.INFO):
        return DCE.hand_over()(self, is_impure_node)
    self.lint()
    cdef bint ask_all = is_impure_node is not None or not PURITY.holds(self._root)
    if is_impure_node is None:
        # While compiling, Inductor decides whether unused random draws must stay.
        compiling = torch._guards.TracingContext.try_get()
        keep_random = torch._inductor.config.fallback_random if compiling else True
        is_impure_node = operator.methodcaller("is_impure", keep_random)
    changed = remove_unused(TORCH.state_of(self), is_impure_node, ask_all, ERASING.holds(self))
    return prune_subgraphs(self) | changed


cdef bint prune_subgraphs(graph) except -1:
    """Eliminate dead code in the child graphs that this one reads, such as a cond's branches."""
    cdef bint changed = False
    if graph.owning_module is not None:
        read = {node.target for node in graph.find_nodes(op="get_attr")}
        for name, child in graph.owning_module.named_children():
            if name in read and isinstance(child, fx.GraphModule):
                changed |= child.graph.eliminate_dead_code()
                child.recompile()
    return changed


# Copying


cdef inline bint can_copy(graph) except -1:
    return COPYING.holds(graph) and plain_state(graph) is not None


cdef inline bint has_usual_arguments(node) noexcept:
    return (
        type(node) is TORCH.node_type and is_whole(node)
        and type((<NodeBase>node)._args) is tuple and isinstance((<NodeBase>node)._kwargs, dict)
    )


def node_copy(self, node, arg_transform=NOT_GIVEN):
    if arg_transform is None or not (has_usual_arguments(node) and can_copy(self)):
        given = () if arg_transform is NOT_GIVEN else (arg_transform,)
        return NODE_COPY.hand_over()(self, node, *given)
    return copy_node(TORCH, self, node, None if arg_transform is NOT_GIVEN else arg_transform, True)


def graph_copy(self, g, val_map, return_output_node=False):
    if not can_copy(self) or plain_state(g) is None:
        return GRAPH_COPY.hand_over()(self, g, val_map, return_output_node)
    ending = copy_graph(TORCH, self, g, val_map, True)
    return ending if ending is None or return_output_node else ending[0]


def deepcopy(self, memo=None):
    result = fx.graph.Graph(tracer_cls=self._tracer_cls)
    if not can_copy(result) or plain_state(self) is None or memo and type(memo) is not dict:
        return DEEPCOPY.hand_over()(self, memo)
    result._codegen = copy.deepcopy(self._codegen)
    clone_nodes(TORCH, result, self, memo)
    return result

"""`Graph`, with its view of nodes and its insertion points."""

cimport cython
from cpython.object cimport Py_TYPE, PyObject, PyTypeObject

from fastfx.ir.code.codegen cimport generate
from fastfx.ir.copying cimport clone_nodes, copy_graph, copy_node
from fastfx.ir.dead_code cimport remove_unused
from fastfx.ir.edit cimport check_target, create_node, erase_node, find_nodes
from fastfx.ir.layout cimport (
    OUTPUT, ROOT, Host, NodeBase, _PyType_Lookup, as_node, next_live, opcode, own_attributes,
    previous_live,
)
from fastfx.ir.lint cimport lint
from fastfx.ir.native cimport GraphBase, OrderedNode, native_host
from fastfx.ir.node cimport Node
from fastfx.ir.targets cimport check_indexable, index_add

import contextlib
import copy
import inspect
import pkgutil

from fastfx.errors import GraphError
from fastfx.ir import conventions
from fastfx.ir.code import printing
from fastfx.ir.source import CodeGen, PythonCode

cdef Host NATIVE = native_host()
cdef object NOT_GIVEN = object()
cdef object EMPTY = inspect.Signature.empty  # torch.fx's way to say the same


@cython.final
@cython.internal
cdef class NodeIterator:
    cdef NodeBase root, current
    cdef bint backwards

    def __iter__(self):
        return self

    def __next__(self):
        if self.current is not None:
            if self.backwards:
                self.current = previous_live(NATIVE, self.current)
            else:
                self.current = next_live(NATIVE, self.current)
            if self.current is not self.root:
                return self.current
            self.current = None
        raise StopIteration


@cython.final
cdef class NodeList:
    """The nodes of a graph, in order.

    The graph may be edited during iteration. Each step goes from the node last seen to its present
    neighbour, so erased nodes are skipped and nodes inserted further on are met.
    """

    cdef Graph graph

    def __cinit__(self, Graph graph not None):
        self.graph = graph

    def __len__(self):
        return self.graph.size

    def __iter__(self):
        return self.iterate(False)

    def __reversed__(self):
        return self.iterate(True)

    cdef NodeIterator iterate(self, bint backwards):
        cdef NodeIterator iterator = NodeIterator.__new__(NodeIterator)
        iterator.root = iterator.current = self.graph.root
        iterator.backwards = backwards
        return iterator


@cython.final
cdef class InsertPoint:
    """Moves a graph's insertion point at once, and moves it back at the end of a `with` block."""

    cdef Graph graph
    cdef OrderedNode earlier_anchor
    cdef bint earlier_after

    def __cinit__(self, Graph graph not None, anchor, bint after):
        cdef Node node = <Node>as_node(NATIVE, anchor)
        if node.graph is not graph or node._next is node and node is not graph.root:
            raise AssertionError(f"cannot insert next to {node}: it is not in this graph")
        if node._erased:
            raise GraphError(f"cannot insert next to {node}: it was erased")
        self.graph = graph
        self.earlier_anchor, self.earlier_after = graph.anchor, graph.after_anchor
        graph.anchor, graph.after_anchor = node, after

    def __enter__(self):
        pass

    def __exit__(self, kind, error, traceback):
        self.graph.anchor, self.graph.after_anchor = self.earlier_anchor, self.earlier_after


cdef class Graph(GraphBase):
    """A list of nodes in which each uses earlier ones, with the interface of `torch.fx.Graph`."""

    def __cinit__(self, *args, **kwargs):
        self._codegen = CodeGen()
        conventions.current()  # if torch is imported, its pytree learns of our containers

    def __init__(self, owning_module=None, tracer_cls=None, tracer_extras=None):
        self.owner = owning_module
        self._tracer_cls = tracer_cls
        self._tracer_extras = tracer_extras

    @property
    def owning_module(self):
        return self.owner

    @owning_module.setter
    def owning_module(self, module):
        self.owner = module

    @property
    def nodes(self):
        return NodeList(self)

    @property
    def _root(self):
        return self.root

    @property
    def _len(self):
        return self.size

    # Creating nodes

    def create_node(self, op, target, args=None, kwargs=None, name=None, type_expr=None):
        """Add a node at the insertion point. It gets a free name like `name`, or its target's."""
        return create_checked(self, op, target, args, kwargs, name, type_expr)

    def placeholder(self, name, type_expr=None, default_value=NOT_GIVEN):
        """Add an input."""
        args = () if default_value is NOT_GIVEN or default_value is EMPTY else (default_value,)
        return create(self, "placeholder", name, args, None, None, type_expr)

    def get_attr(self, qualified_name, type_expr=None):
        """Add a read of the module's attribute at a dotted path."""
        return create(self, "get_attr", qualified_name, None, None, None, type_expr)

    def call_module(self, module_name, args=None, kwargs=None, type_expr=None):
        """Add a call of the module's attribute at a dotted path."""
        return create(self, "call_module", module_name, args, kwargs, None, type_expr)

    def call_method(self, method_name, args=None, kwargs=None, type_expr=None):
        """Add a call of a method of `args[0]`."""
        return create(self, "call_method", method_name, args, kwargs, None, type_expr)

    def call_function(self, the_function, args=None, kwargs=None, type_expr=None, name=None):
        """Add a call of a function."""
        return create(self, "call_function", the_function, args, kwargs, name, type_expr)

    def output(self, result, type_expr=None):
        """Add the node that returns `result`."""
        return create(self, "output", "output", (result,), None, None, type_expr)

    def inserting_before(self, n=None):
        """Insert before `n`, or at the start: from now on, or for a `with` block."""
        return InsertPoint(self, self.root, True) if n is None else InsertPoint(self, n, False)

    def inserting_after(self, n=None):
        """Insert directly after `n`, or at the end: from now on, or for a `with` block."""
        return InsertPoint(self, self.root, False) if n is None else InsertPoint(self, n, True)

    # Finding and removing nodes

    def output_node(self):
        cdef NodeBase last = previous_live(NATIVE, self.root)
        if opcode(last.op) != OUTPUT:
            raise AssertionError("the graph does not end with an output node")
        return last

    def find_nodes(self, *, op, target=None, sort=True):
        """List the nodes with this op and target. "call_function" needs a target."""
        if self.index is None:
            index = {}
            for node in self.listed():
                index_add(index, <NodeBase>node)
            self.index = index
        cdef list nodes = find_nodes(self.index, op, target)
        if sort:
            nodes.sort()
        return nodes

    def erase_node(self, to_erase):
        """Remove a node that nothing uses."""
        erase_node(self, as_node(NATIVE, to_erase))

    def eliminate_dead_code(self, is_impure_node=None):
        """Erase the unused nodes that are known to be pure, and return whether there were any.

        `is_impure_node`, if given, decides instead which nodes must stay.
        """
        self.lint()
        if is_impure_node is None:
            # By name, because the passes, which know what calls do, build on this module.
            return bool(pkgutil.resolve_name("fastfx.passes:eliminate_dead_code")(self))
        return remove_unused(self, is_impure_node, True, is_own(self, "erase_node"))

    def lint(self):
        """Raise if a node is out of order, foreign, misnamed or without its attribute."""
        lint(self, object)

    # Copying

    def node_copy(self, node, arg_transform=None):
        """Copy a node of any fastfx graph into this one, mapping its inputs by `arg_transform`."""
        return copy_node(NATIVE, self, node, arg_transform, is_own(self, "create_node"))

    def graph_copy(self, g, val_map, return_output_node=False):
        """Copy the nodes of `g` that are not yet keys of `val_map`, and record the copies there.

        Return what stands for the result of `g`, which gets no output node here.
        """
        if g is self:
            raise GraphError("cannot copy a graph into itself: copy it with copy.deepcopy first")
        cdef bint direct = is_own(self, "create_node") and is_own(self, "node_copy")
        ending = copy_graph(NATIVE, self, g, val_map, direct)
        return ending if ending is None or return_output_node else ending[0]

    def __deepcopy__(self, memo):
        """Copy the nodes, with shallow copies of their `meta`. The copy has no owning module."""
        cdef Graph result = Graph.__new__(type(self))
        memo[id(self)] = result
        result._tracer_cls, result._tracer_extras = self._tracer_cls, self._tracer_extras
        result._codegen = copy.deepcopy(self._codegen, memo)
        try:
            clone_nodes(NATIVE, result, self, None)
        except KeyError:
            self.lint()
            raise
        vars(result).update(copy.deepcopy(instance_state(self), memo))
        return result

    def __copy__(self):
        """Copy the graph with its nodes, since a node belongs to one graph."""
        return self.__deepcopy__({})

    def __reduce__(self):
        from fastfx.ir.pickling import reduce_graph
        return reduce_graph(self, instance_state(self))

    def __setstate__(self, state):
        from fastfx.ir.pickling import fill_graph
        fill_graph(self, state)

    # Code and text

    def python_code(
        self, root_module, *, verbose=False, include_stride=False, include_device=False,
        colored=False, expanded_def=False, record_func=False, additional_meta=None,
    ):
        """Generate a function that runs the graph, and reads attributes from `root_module`.

        torch.fx's display options, such as `verbose=True`, work where torch is imported.
        """
        if not all([step.isidentifier() for step in root_module.split(".")]):
            raise ValueError(f"root_module must be a name, not {root_module!r}")
        given = dict(
            verbose=verbose, include_stride=include_stride, include_device=include_device,
            colored=colored, expanded_def=expanded_def, record_func=record_func,
            additional_meta=additional_meta,
        )
        options = {name: value for name, value in given.items() if value}
        if options:
            return conventions.current().annotated_code(self, root_module, options)
        return PythonCode(*generate(self, self._codegen, root_module, conventions.current(), None))

    def set_codegen(self, codegen):
        self._codegen = codegen

    def on_generate_code(self, make_transformer):
        """Pass the lines of generated code through `make_transformer(present transformer)`.

        It holds from now on, or for a `with` block.
        """
        undo = contextlib.ExitStack()
        earlier = self._codegen._body_transformer
        self._codegen._body_transformer = make_transformer(earlier)
        undo.callback(setattr, self._codegen, "_body_transformer", earlier)
        return undo

    def process_inputs(self, *args):
        return self._codegen.process_inputs(*args)

    def process_outputs(self, out):
        return self._codegen.process_outputs(out)

    def __str__(self):
        return printing.format_graph(self)

    def print_tabular(self):
        print(printing.format_table(self))


cdef dict instance_state(Graph graph):
    """Return the ad-hoc attributes, less wrappers of methods, which are bound to this graph."""
    return {name: value for name, value in vars(graph).items() if not hasattr(Graph, name)}


cdef inline bint is_own(Graph graph, str method) except -1:
    """Whether neither a subclass nor the instance overrides a method."""
    cdef dict attributes = own_attributes(graph)
    if attributes and method in attributes:
        return False
    if type(graph) is Graph:
        return True
    cdef PyObject* found = _PyType_Lookup(Py_TYPE(graph), method)
    return found == _PyType_Lookup(<PyTypeObject*>Graph, method)


cdef inline object create(Graph graph, str op, target, args, kwargs, name, type_expr):
    if is_own(graph, "create_node"):
        return create_checked(graph, op, target, args, kwargs, name, type_expr)
    return graph.create_node(op, target, args, kwargs, name, type_expr)


cdef object create_checked(Graph graph, op, target, args, kwargs, name, type_expr):
    check_target(op, target)
    if opcode(op) == ROOT:
        raise AssertionError("a graph has one root, which it makes itself")
    check_indexable(target)
    if not isinstance(args, tuple):
        if args:
            raise AssertionError(f"args must be a tuple, not {type(args).__name__}")
        args = None
    elif type(args) is not tuple:
        args = tuple(args)
    if not isinstance(kwargs, dict):
        if kwargs:
            raise AssertionError(f"kwargs must be a dict, not {type(kwargs).__name__}")
        kwargs = None
    return create_node(graph, op, target, args, kwargs, name, type_expr)

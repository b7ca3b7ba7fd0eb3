"""Flatten, unflatten, map and search pytrees.

Tuples, lists and dicts are opened in place, and other registered types through their own functions.
A map makes no TreeSpec.
"""

cimport cython
from cpython.object cimport PyObject, PyTypeObject

from fastfx.ir.layout cimport _PyType_Lookup
from fastfx.torch.upstream.originals cimport Original, original

from collections import namedtuple
from types import UnionType

from torch.utils import _pytree

cdef extern from *:
    """
    #define fastfx_set_slot(slot, owner, value) Py_TYPE(slot)->tp_descr_set(slot, owner, value)
    """
    int set_slot "fastfx_set_slot"(object slot, object owner, object value) except -1

cdef enum:
    MAX_DEPTH = 150  # PyTorch takes deeper trees, and cyclic ones, with Python's recursion limit.

cdef dict REGISTRY = _pytree.SUPPORTED_NODES
cdef object SPEC = _pytree.TreeSpec
cdef object LEAF = _pytree._LEAF_SPEC
cdef tuple SLOTS = tuple([
    vars(SPEC)[name]
    for name in ("type", "_context", "_children", "num_nodes", "num_leaves", "num_children")
])
cdef object OPEN_TUPLE = _pytree._tuple_flatten, CLOSE_TUPLE = _pytree._tuple_unflatten
cdef object OPEN_LIST = _pytree._list_flatten, CLOSE_LIST = _pytree._list_unflatten
cdef object OPEN_DICT = _pytree._dict_flatten
cdef tuple TYPE_FILTERS = (type, tuple, UnionType)


cdef Original upstream(str name):
    return original(f"torch.utils._pytree:{name}")


cdef Original UNFLATTEN = upstream("TreeSpec.unflatten")


class TooDeep(Exception):
    """A tree is nested more deeply than the C stack is known to allow."""


cdef object too_deep(str name):
    """Return PyTorch's function of this name."""
    return upstream(name).because("a very deep or cyclic tree")


cdef inline object node_type(tree):
    """Return the key under which a tree's type would be registered."""
    kind = type(tree)
    if kind is tuple or not isinstance(tree, tuple):
        return kind
    if type(kind) is type and _PyType_Lookup(<PyTypeObject*>kind, "_fields") == <PyObject*>NULL:
        return kind
    return namedtuple if _pytree.is_namedtuple_class(kind) else kind


cdef inline object rules_for(tree, is_leaf):
    """Return the NodeDef of a container, or None for a leaf."""
    if is_leaf is not None and is_leaf(tree):
        return None
    return REGISTRY.get(node_type(tree))


cdef inline tuple opened(tree, rules, int depth):
    """Return a container's children and context."""
    if depth > MAX_DEPTH:
        raise TooDeep
    flatten = rules[1]
    if flatten is OPEN_TUPLE and type(tree) is tuple or flatten is OPEN_LIST:
        return tree, None
    if flatten is OPEN_DICT and type(tree) is dict:
        return list((<dict>tree).values()), list(<dict>tree)
    children, context = flatten(tree)
    return children, context


cdef inline object closed(rules, list children, context):
    unflatten = rules[2]
    if unflatten is CLOSE_TUPLE:
        return tuple(children)
    return children if unflatten is CLOSE_LIST else unflatten(children, context)


# Flattening


cdef object spec_of(tree, is_leaf, list leaves, Py_ssize_t* nodes, int depth):
    """Append a tree's leaves, add its size to `nodes`, and return its TreeSpec."""
    cdef Py_ssize_t first_node = nodes[0], first_leaf = len(leaves)
    nodes[0] += 1
    rules = rules_for(tree, is_leaf)
    if rules is None:
        leaves.append(tree)
        return LEAF
    children, context = opened(tree, rules, depth)
    cdef list specs = [spec_of(child, is_leaf, leaves, nodes, depth + 1) for child in children]
    spec = (<PyTypeObject*>SPEC).tp_new(SPEC, <PyObject*>(), NULL)
    set_slot(SLOTS[0], spec, node_type(tree))
    set_slot(SLOTS[1], spec, context)
    set_slot(SLOTS[2], spec, specs)
    set_slot(SLOTS[3], spec, nodes[0] - first_node)
    set_slot(SLOTS[4], spec, len(leaves) - first_leaf)
    set_slot(SLOTS[5], spec, len(specs))
    return spec


def tree_flatten(tree, is_leaf):
    cdef list leaves = []
    cdef Py_ssize_t nodes = 0
    try:
        return leaves, spec_of(tree, is_leaf, leaves, &nodes, 0)
    except TooDeep:
        pass
    return too_deep("tree_flatten")(tree, is_leaf)


cdef int gather(tree, is_leaf, list leaves, int depth) except -1:
    rules = rules_for(tree, is_leaf)
    if rules is None:
        leaves.append(tree)
    else:
        for child in opened(tree, rules, depth)[0]:
            gather(child, is_leaf, leaves, depth + 1)
    return 0


def tree_leaves(tree, is_leaf):
    cdef list leaves = []
    try:
        gather(tree, is_leaf, leaves, 0)
        return leaves
    except TooDeep:
        pass
    return too_deep("tree_leaves")(tree, is_leaf)


def arg_tree_leaves(*args, **kwargs):
    return tree_leaves((*args, *kwargs.values()), None)


def tree_is_leaf(tree, is_leaf):
    return rules_for(tree, is_leaf) is None


# Unflattening


cdef object build(spec, leaves, Py_ssize_t* taken, int depth):
    if spec is LEAF:
        taken[0] += 1
        return leaves[taken[0] - 1]
    cdef Py_ssize_t first = taken[0]
    if type(spec) is not SPEC or spec.type is None or depth > MAX_DEPTH:  # such as a copied leaf
        taken[0] += spec.num_leaves
        if type(spec) is SPEC or type(spec) is type(LEAF):
            return UNFLATTEN.function(spec, leaves[first:taken[0]])
        return spec.unflatten(leaves[first:taken[0]])
    rules = REGISTRY[spec.type]
    cdef list children = [build(child, leaves, taken, depth + 1) for child in spec._children]
    return closed(rules, children, spec._context)


def unflatten(self, leaves):
    cdef Py_ssize_t taken = 0
    if not isinstance(leaves, (list, tuple)):
        leaves = list(leaves)
    if type(self) is not SPEC and self is not LEAF or len(leaves) != self.num_leaves:
        return UNFLATTEN.because("a subclass or copy of a TreeSpec, or an error")(self, leaves)
    return build(self, leaves, &taken, 0)


def tree_unflatten(leaves, treespec):
    if type(treespec) is SPEC or treespec is LEAF:
        return unflatten(treespec, leaves)
    return upstream("tree_unflatten").because("not a plain TreeSpec")(leaves, treespec)


# Mapping. As in PyTorch, the whole tree is opened before the function sees the first leaf.


@cython.final
@cython.internal
@cython.freelist(32)
cdef class Shell:
    """A container without its leaves, each of which is None among its `children`."""

    cdef object rules, context
    cdef list children


cdef Shell shell_of(tree, is_leaf, list leaves, int depth):
    rules = rules_for(tree, is_leaf)
    if rules is None:
        leaves.append(tree)
        return None
    cdef Shell shell = Shell.__new__(Shell)
    children, shell.context = opened(tree, rules, depth)
    shell.rules = rules
    shell.children = [shell_of(child, is_leaf, leaves, depth + 1) for child in children]
    return shell


cdef object fill(Shell shell, list leaves, Py_ssize_t* taken):
    if shell is None:
        taken[0] += 1
        return leaves[taken[0] - 1]
    cdef list children = [fill(<Shell>child, leaves, taken) for child in shell.children]
    return closed(shell.rules, children, shell.context)


cdef object map_leaves(selector, function, tree, is_leaf, bint rebuilds):
    """Call `function` on the leaves that `selector` picks: types, a predicate, or None for all."""
    cdef list leaves = []
    cdef Py_ssize_t i, taken = 0
    cdef bint by_type = isinstance(selector, TYPE_FILTERS)
    cdef Shell shell
    try:
        shell = shell_of(tree, is_leaf, leaves, 0)
    except TooDeep:
        if selector is not None:
            function = _pytree.map_only(selector)(function)
        return too_deep("tree_map" if rebuilds else "tree_map_")(function, tree, is_leaf=is_leaf)
    for i in range(len(leaves)):
        leaf = leaves[i]
        if selector is None or (isinstance(leaf, selector) if by_type else selector(leaf)):
            leaves[i] = function(leaf)
    return fill(shell, leaves, &taken) if rebuilds else tree


def tree_map(func, tree, *rests, is_leaf):
    if rests:
        return upstream("tree_map").because("several trees")(func, tree, *rests, is_leaf=is_leaf)
    return map_leaves(None, func, tree, is_leaf, True)


def tree_map_(func, tree, *rests, is_leaf):
    if rests:
        return upstream("tree_map_").because("several trees")(func, tree, *rests, is_leaf=is_leaf)
    return map_leaves(None, func, tree, is_leaf, False)


cdef inline object checked(selector):
    if not (isinstance(selector, TYPE_FILTERS) or callable(selector)):
        _pytree.map_only(selector)  # It raises PyTorch's error.
    return selector


def tree_map_only(selector, func, tree, is_leaf):
    return map_leaves(checked(selector), func, tree, is_leaf, True)


def tree_map_only_(selector, func, tree, is_leaf):
    return map_leaves(checked(selector), func, tree, is_leaf, False)


# Searching, which stops at the first leaf that settles the answer.


cdef bint finds(types, predicate, bint wanted, tree, is_leaf, int depth) except -1:
    """Tell whether the predicate gives `wanted` for some leaf of these types."""
    rules = rules_for(tree, is_leaf)
    if rules is None:
        return isinstance(tree, types) and bool(predicate(tree)) == wanted
    children = _pytree.tree_iter(tree, is_leaf) if depth > MAX_DEPTH else opened(tree, rules, 0)[0]
    for child in children:
        if finds(types, predicate, wanted, child, is_leaf, depth + 1):
            return True
    return False


def tree_any(pred, tree, is_leaf):
    return finds(object, pred, True, tree, is_leaf, 0)


def tree_all(pred, tree, is_leaf):
    return not finds(object, pred, False, tree, is_leaf, 0)


def tree_any_only(types, pred, tree, is_leaf):
    return finds(types, pred, True, tree, is_leaf, 0)


def tree_all_only(types, pred, tree, is_leaf):
    return not finds(types, pred, False, tree, is_leaf, 0)

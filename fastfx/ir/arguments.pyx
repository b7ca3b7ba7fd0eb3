"""Walks over a node's arguments: nested tuples, lists, dicts and slices."""

from cpython.dict cimport PyDict_Next, PyDict_SetItem, PyDict_Size, PyDict_Update
from cpython.list cimport (
    PyList_Append, PyList_GET_ITEM, PyList_GET_SIZE, PyList_GetSlice, PyList_SetSlice,
)
from cpython.object cimport PyObject, PyTypeObject
from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_GET_ITEM, PyTuple_GET_SIZE, PyTuple_New, PyTuple_SET_ITEM

from fastfx.ir.layout cimport MAX_DEPTH, Host, is_node


cdef extern from "Python.h":
    void PyObject_GC_UnTrack(void* container)


cdef int check_depth(int depth) except -1:
    if depth > MAX_DEPTH:
        raise RecursionError(
            f"an argument contains itself, or nests more than {<int>MAX_DEPTH} levels deep"
        )
    return 0


cdef inline object new_empty(type cls):
    """Make an immutable container without calling its class, to be filled through the C API."""
    return (<PyTypeObject*>cls).tp_new(cls, <PyObject*>(), NULL)


cdef inline object finished(Host host, container, bint all_scalars):
    """Untrack a container that is in no cycle, to spare the collector. torch's could be in one."""
    if all_scalars and not host.exact:
        PyObject_GC_UnTrack(<PyObject*>container)
    return container


cdef inline void put(tuple fresh, Py_ssize_t i, item) noexcept:
    """Fill an empty slot of a new tuple, which takes a reference of its own."""
    Py_INCREF(item)
    PyTuple_SET_ITEM(fresh, i, item)


cdef object rebuild(Host host, argument, Mapping mapping, context):
    """Map the leaves, and make lists and dicts immutable.

    A container that is immutable already, and in which nothing changes, is returned as it is.
    """
    return rebuild_at(host, argument, mapping, context, 0)


cdef inline object rebuild_at(Host host, argument, Mapping mapping, context, int depth):
    if isinstance(argument, tuple):
        return rebuild_tuple(host, argument, mapping, context, depth + 1)
    if isinstance(argument, list):
        return rebuild_list(host, argument, mapping, context, depth + 1)
    if isinstance(argument, dict):
        return rebuild_dict(host, argument, mapping, context, depth + 1)
    if type(argument) is slice:
        bounds = (argument.start, argument.stop, argument.step)
        start, stop, step = rebuild_tuple(host, bounds, mapping, context, depth + 1)
        return slice(start, stop, step)
    return mapping(host, context, argument)


cdef object rebuild_tuple(Host host, items, Mapping mapping, context, int depth):
    cdef Py_ssize_t i, j, size = PyTuple_GET_SIZE(items)
    cdef bint plain = type(items) is tuple
    cdef tuple result = None if plain else PyTuple_New(size)
    check_depth(depth)
    for i in range(size):
        item = <object>PyTuple_GET_ITEM(items, i)
        mapped = rebuild_at(host, item, mapping, context, depth)
        if result is None:
            if mapped is item:
                continue
            result = PyTuple_New(size)
            for j in range(i):
                put(result, j, <object>PyTuple_GET_ITEM(items, j))
        put(result, i, mapped)
    if not plain and hasattr(items, "_fields"):
        return type(items)(*result)
    return items if result is None else result


cdef object rebuild_list(Host host, items, Mapping mapping, context, int depth):
    cdef Py_ssize_t i = 0
    check_depth(depth)
    cdef bint all_scalars = True
    result = None if type(items) is host.list_type else new_empty(host.list_type)
    while i < PyList_GET_SIZE(items):  # a callback may shorten the list
        item = <object>PyList_GET_ITEM(items, i)
        mapped = rebuild_at(host, item, mapping, context, depth)
        if result is None and mapped is not item:
            result = new_empty(host.list_type)
            PyList_SetSlice(result, 0, 0, PyList_GetSlice(items, 0, i))
        if result is not None:
            PyList_Append(result, mapped)
        all_scalars &= is_scalar(mapped)
        i += 1
    return items if result is None else finished(host, result, all_scalars)


cdef object rebuild_dict(Host host, items, Mapping mapping, context, int depth):
    cdef Py_ssize_t cursor = 0
    cdef PyObject* key
    cdef PyObject* value
    if PyDict_Size(items) == 0:
        return items if type(items) is host.dict_type else host.no_kwargs
    check_depth(depth)
    cdef bint all_scalars = True
    result = None if type(items) is host.dict_type else new_empty(host.dict_type)
    while PyDict_Next(items, &cursor, &key, &value):
        name, item = <object>key, <object>value
        mapped = rebuild_at(host, item, mapping, context, depth)
        if result is None and mapped is not item:
            result = new_empty(host.dict_type)
            PyDict_Update(result, items)
        if result is not None:
            PyDict_SetItem(result, name, mapped)
        all_scalars &= is_scalar(name) and is_scalar(mapped)
    return items if result is None else finished(host, result, all_scalars)


cdef object call_on_node(Host host, function, leaf):
    return function(leaf) if is_node(host, leaf) else leaf


cdef object call_on_leaf(Host host, function, leaf):
    return function(leaf)


cdef object map_nodes(Host host, argument, function):
    return rebuild(host, argument, call_on_node, function)


cdef object map_leaves(Host host, argument, function):
    return rebuild(host, argument, call_on_leaf, function)


cdef int visit_nodes(Host host, argument, Visit visit, context) except -1:
    """Visit the nodes in the order in which `rebuild` meets them, allocating nothing."""
    return visit_at(host, argument, visit, context, 0)


cdef inline int visit_at(Host host, argument, Visit visit, context, int depth) except -1:
    if type(argument) is host.node_type:
        return visit(host, context, argument)
    if is_scalar(argument) or argument is host.no_kwargs:
        return 0
    return visit_inside(host, argument, visit, context, depth + 1)


cdef int visit_inside(Host host, argument, Visit visit, context, int depth) except -1:
    cdef Py_ssize_t i = 0
    cdef PyObject* value
    if isinstance(argument, tuple):
        check_depth(depth)
        for i in range(PyTuple_GET_SIZE(argument)):
            visit_at(host, <object>PyTuple_GET_ITEM(argument, i), visit, context, depth)
    elif isinstance(argument, list):
        check_depth(depth)
        while i < PyList_GET_SIZE(argument):
            item = <object>PyList_GET_ITEM(argument, i)
            visit_at(host, item, visit, context, depth)
            i += 1
    elif isinstance(argument, dict):
        check_depth(depth)
        while PyDict_Next(argument, &i, NULL, &value):
            item = <object>value
            visit_at(host, item, visit, context, depth)
    elif type(argument) is slice:
        bounds = (argument.start, argument.stop, argument.step)
        visit_inside(host, bounds, visit, context, depth)
    elif is_node(host, argument):
        visit(host, context, argument)
    return 0

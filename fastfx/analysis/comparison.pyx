"""Comparing nodes' arguments exactly: 0.0 is not -0.0, and 1 is neither 1.0 nor True."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals

from fastfx.ir.arguments cimport check_depth
from fastfx.ir.flow cimport Flow, position
from fastfx.ir.ints cimport Ints

from struct import pack

from fastfx.errors import GraphError


@cython.final
cdef class Numbers:
    """A number for each node, at first its position. Nodes with one number count as equal."""

    def __cinit__(self, Flow flow not None):
        cdef Py_ssize_t i
        self.flow, self.of = flow, Ints(flow.size)
        for i in range(flow.size):
            self.of.at[i] = i

    def matches(self, graph):
        """Tell whether a graph, the same one or a copy, is now as the snapshot was."""
        cdef Numbers other
        cdef Py_ssize_t i
        try:
            other = Numbers(Flow(graph))
        except GraphError:
            return False
        if self.flow.size != other.flow.size:
            return False
        for i in range(self.flow.size):
            PyErr_CheckSignals()
            if not (
                self.flow.ops[i] == other.flow.ops[i]
                and same(self, self.flow.targets[i], other, other.flow.targets[i], 0)
                and same_arguments(self, i, other, i)
            ):
                return False
        return True


cdef size_t hash_arguments(Numbers numbers, Py_ssize_t i, size_t seed) except? 0:
    """Hash the arguments of a node that has no mutable literal."""
    cdef size_t code = hash_of(numbers, numbers.flow.args[i], seed, 0)
    kwargs = numbers.flow.kwargs[i]
    return hash_of(numbers, by_name(kwargs), code, 0) if kwargs else code


cdef bint same_arguments(Numbers ours, Py_ssize_t i, Numbers theirs, Py_ssize_t j) except -1:
    if not same(ours, ours.flow.args[i], theirs, theirs.flow.args[j], 0):
        return False
    first, second = ours.flow.kwargs[i], theirs.flow.kwargs[j]
    return not (first or second) or same(ours, by_name(first), theirs, by_name(second), 0)


cdef list by_name(kwargs):
    """The order in which a call passes its keywords makes no difference."""
    return [(name, kwargs[name]) for name in sorted(kwargs)]


cdef size_t hash_of(Numbers numbers, argument, size_t code, int depth) except? 0:
    cdef Py_ssize_t at = position(numbers.flow, argument)
    if at >= 0:
        return mix(code, numbers.of.at[at])
    cdef tuple parts = parts_of(argument)
    if parts is None:
        return mix(mix(code, 1), hash_of_leaf(argument))
    check_depth(depth)
    for part in parts:
        code = hash_of(numbers, part, code, depth + 1)
    return mix(code, len(parts))


cdef bint same(Numbers ours, first, Numbers theirs, second, int depth) except -1:
    cdef Py_ssize_t i = position(ours.flow, first), j = position(theirs.flow, second)
    if i >= 0 or j >= 0:
        return i >= 0 and j >= 0 and ours.of.at[i] == theirs.of.at[j]
    if type(first) is not type(second):
        return False
    cdef tuple first_parts = parts_of(first), second_parts = parts_of(second)
    if first_parts is None:
        return first is second or same_leaf(first, second)
    check_depth(depth)
    if len(first_parts) != len(second_parts):
        return False
    for i in range(len(first_parts)):
        if not same(ours, first_parts[i], theirs, second_parts[i], depth + 1):
            return False
    return True


cdef inline size_t mix(size_t code, size_t value) noexcept:
    cdef unsigned long long mixed = (code * 31ULL + value + 1) * 0x9E3779B97F4A7C15ULL
    return mixed ^ (mixed >> 29)


cdef inline tuple parts_of(argument):
    """Return what a container holds, or None for a leaf."""
    if isinstance(argument, (tuple, list)):
        return tuple(argument)
    if isinstance(argument, dict):
        return (*argument, *argument.values())
    if type(argument) is slice:
        return (argument.start, argument.stop, argument.step)
    return None


cdef Py_ssize_t hash_of_leaf(leaf) except? -1:
    if isinstance(leaf, float) and leaf != leaf:
        return 0  # Python hashes each NaN by its address.
    return id(leaf) if type(leaf).__hash__ is None else hash(leaf)


cdef bint same_leaf(first, second) except -1:
    """Compare values of one type. Equality alone would take 0.0 for -0.0."""
    if type(first) is int or type(first) is str:
        return first == second
    if isinstance(first, float):
        return pack("d", first) == pack("d", second)
    if hasattr(first, "__len__") and not isinstance(first, (bytes, range)):
        return False  # Arrays compare element by element, and their repr leaves some out.
    return bool(first == second) and repr(first) == repr(second)

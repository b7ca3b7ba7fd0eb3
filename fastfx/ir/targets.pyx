"""What a node's target decides: its default name, and its place in the `find_nodes` index.

The index is torch.fx's: a dict from `(op, function or None)` to a dict whose keys are nodes.
Hashing and naming an ATen operator runs Python code, so both are remembered for *stable*
targets: those that live as long as the process and never change their name.
"""

cimport cython
from cpython.dict cimport PyDict_SetItem
from cpython.object cimport PyObject

from fastfx.ir.layout cimport CALL_FUNCTION, NodeBase, opcode
from fastfx.ir.names cimport Stem, parse_name, snake_case
from fastfx.ir.positions cimport Positions, position_in

from types import BuiltinFunctionType, ModuleType


cdef extern from "Python.h":
    PyObject* _PyDict_GetItem_KnownHash(object mapping, object key, Py_hash_t hash) except? NULL
    PyObject* PyCFunction_GET_SELF(object function)


@cython.final
@cython.internal
cdef class Known:
    cdef str word
    cdef Stem stem
    cdef tuple key
    cdef Py_hash_t key_hash


cdef Positions stable_targets = Positions()
cdef list facts = []  # a Known for each of the stable targets
cdef set stable_types = set()
cdef object builtin_function = BuiltinFunctionType


cdef int add_stable_type(type cls) except -1:
    stable_types.add(cls)
    return 0


cpdef bint is_stable(target) except -1:
    cdef PyObject* bound_to
    if type(target) is builtin_function:
        bound_to = PyCFunction_GET_SELF(target)
        return bound_to == NULL or isinstance(<object>bound_to, ModuleType)
    return type(target) in stable_types


cdef inline Known recall(target):
    """Return None if the target is not stable."""
    cdef Py_ssize_t found = position_in(stable_targets, target)
    if found >= 0:
        return <Known>facts[found]
    return learn(target) if is_stable(target) else None


cdef Known learn(target):
    cdef Known known = Known.__new__(Known)
    known.word = snake_case(target.__name__)
    known.stem = parse_name(known.word)
    known.key = ("call_function", target)
    known.key_hash = hash(known.key)
    if position_in(stable_targets, target) < 0:  # hashing may have let another thread in
        stable_targets.append(target)
        facts.append(known)
    return known


cdef str target_word(target):
    """The target's name in snake case. Return None for a callable without a name."""
    cdef Known known
    cdef str name
    if isinstance(target, str):
        name = str(target)
        return snake_case(name[2:-2] if name.startswith("__") and name.endswith("__") else name)
    known = recall(target)
    if known is not None:
        return known.word
    given = getattr(target, "__name__", None)
    return snake_case(given) if type(given) is str else None


cdef Stem stem_for(target):
    cdef Known known = None if isinstance(target, str) else recall(target)
    if known is not None:
        return known.stem
    cdef str word = target_word(target)
    return None if word is None else parse_name(word)


cdef int check_indexable(target) except -1:
    """Refuse an unhashable target at once, though the index may only be built later."""
    if not isinstance(target, str) and recall(target) is None:
        hash(target)
    return 0


cdef object bucket_for(index, op, target, bint create):
    """Return the dict of nodes with this op and function; None if there is none."""
    cdef bint is_call = opcode(op) == CALL_FUNCTION
    cdef Known known = recall(target) if is_call else None
    cdef tuple key = known.key if known is not None else (op, target if is_call else None)
    cdef Py_hash_t key_hash = known.key_hash if known is not None else hash(key)
    cdef PyObject* found = _PyDict_GetItem_KnownHash(index, key, key_hash)
    if found != NULL:
        return <object>found
    if not create:
        return None
    bucket = {}
    PyDict_SetItem(index, key, bucket)
    return bucket


cdef inline dict bucket_of(index, NodeBase node, bint create):
    op, target = node.op, node.target
    return bucket_for(index, op, target, create)


cdef int index_add(index, NodeBase node) except -1:
    bucket_of(index, node, True)[node] = None
    return 0


cdef bint index_has(index, NodeBase node) except -1:
    cdef dict bucket = bucket_of(index, node, False)
    return bucket is not None and node in bucket


cdef bint index_remove(index, NodeBase node) except -1:
    """Return whether the node was there."""
    cdef dict bucket = bucket_of(index, node, False)
    return bucket is not None and bucket.pop(node, False) is not False

"""Dead code elimination."""

from fastfx.ir.flow cimport Flow
from fastfx.ir.ints cimport Ints
from fastfx.passes.edits cimport erase_nodes
from fastfx.analysis.effects cimport IMPURE, Effects

from fastfx.passes.subject import Subject


def eliminate_dead_code(subject, *, pure=(), dialect=None):
    """Erase the unused nodes that are known to be pure, and tell whether there were any.

    Writes, random draws, checks and unknown calls stay. `pure` lists targets that the user
    vouches for.
    """
    work = Subject(subject, dialect, pure)
    cdef Effects effects = Effects(work.graph, work.dialect, pure)
    cdef Flow flow = effects.flow
    cdef Ints used = Ints(flow.size)
    cdef Py_ssize_t i, k
    cdef list dead = []
    for i in reversed(range(flow.size)):
        if used.at[i] or effects.flags.at[i] & IMPURE:
            for k in range(flow.input_start[i], flow.input_start[i + 1]):
                used.at[flow.inputs[k]] = True
        else:
            dead.append(flow.nodes[i])
    if dead:
        with work.editing():
            erase_nodes(work.graph, dead[::-1])
    return work.result(bool(dead))

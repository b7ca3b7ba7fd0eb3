"""torch.fx's dead code sweep, in which a predicate decides what must stay.

`fastfx.passes.eliminate_dead_code` is the one that tracks writes and random draws.
"""

from cpython.exc cimport PyErr_CheckSignals

from fastfx.ir.edit cimport erase_node
from fastfx.ir.layout cimport (
    CALL_FUNCTION, GraphState, Host, NodeBase, as_node, is_plain_node, opcode, previous_live,
)
from fastfx.ir.positions cimport Positions, position_in
from fastfx.ir.targets cimport is_stable
from fastfx.ir.uses cimport user_count


cdef bint remove_unused(GraphState state, is_impure, bint ask_all, bint direct) except -1:
    """Erase the unused nodes that are not `is_impure`, last first. Return whether any was.

    A user's predicate sees every node (`ask_all`). The default one has the same answer for all
    calls of a stable function, so it is asked once. `direct` says that `erase_node` is not
    overridden.
    """
    cdef Host host = state.host
    cdef NodeBase root = host.root_of(state.graph), node = previous_live(host, root)
    cdef Positions asked = Positions()
    cdef list answers = []
    cdef Py_ssize_t found
    cdef bint stays, changed = False
    while node is not root:
        target = node.target
        if ask_all or not is_plain_node(host, node) or opcode(node.op) != CALL_FUNCTION:
            stays = is_impure(node)
        elif user_count(host, node):
            stays = True
        elif (found := position_in(asked, target)) >= 0:
            stays = answers[found]
        else:
            stays = is_impure(node)
            if is_stable(target):
                asked.append(target)
                answers.append(stays)
        if not stays and not user_count(host, as_node(host, node)):
            if direct and not node._erased:
                erase_node(state, node)
            else:
                state.graph.erase_node(node)
            changed = True
        PyErr_CheckSignals()
        node = previous_live(host, as_node(host, node))
    return changed

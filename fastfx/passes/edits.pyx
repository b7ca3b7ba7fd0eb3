"""Editing a graph of any host through its public methods."""

from cpython.exc cimport PyErr_CheckSignals

from fastfx.ir.flow cimport Flow


cdef int replace_inputs(Flow flow, Py_ssize_t user, list stand_ins) except -1:
    """Make a node use `stand_ins[position]`, a node or a literal, for each of its inputs.

    Its arguments are rewritten once, however many change, which keeps wide nodes linear.
    """
    cdef Py_ssize_t k
    cdef list replaced = []
    for k in range(flow.input_start[user], flow.input_start[user + 1]):
        if stand_ins[flow.inputs[k]] is not flow.nodes[flow.inputs[k]]:
            replaced.append(flow.inputs[k])
    if not replaced:
        return 0
    PyErr_CheckSignals()
    node = flow.nodes[user]
    for hook in getattr(flow.graph.owning_module, "_replace_hooks", None) or ():
        for source in replaced:
            hook(old=flow.nodes[source], new=stand_ins[source].name, user=node)
    node.args = flow.substitute(flow.args[user], stand_ins)
    if flow.kwargs[user]:
        node.kwargs = flow.substitute(flow.kwargs[user], stand_ins)
    return 0


cdef int erase_nodes(graph, list nodes) except -1:
    """Erase nodes that are listed in graph order, and that only one another use."""
    erase = graph.erase_node
    for node in reversed(nodes):
        PyErr_CheckSignals()
        erase(node)
    return 0

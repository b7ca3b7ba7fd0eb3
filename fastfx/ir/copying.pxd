from fastfx.ir.layout cimport GraphState, Host, NodeBase

cdef object copy_of_meta(meta)
cdef object copy_node(Host host, graph, node, transform, bint direct)
cdef GraphState state_or_none(Host host, graph)
cdef object copy_mapped(Host host, graph, GraphState state, NodeBase node, copies)
cdef object copy_graph(Host host, graph, source, copies, bint direct)
cdef int clone_nodes(Host host, graph, source, copies) except -1

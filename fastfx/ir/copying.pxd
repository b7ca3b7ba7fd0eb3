from fastfx.ir.layout cimport Host

cdef object copy_node(Host host, graph, node, transform, bint direct)
cdef object copy_graph(Host host, graph, source, copies, bint direct)
cdef int clone_nodes(Host host, graph, source, copies) except -1

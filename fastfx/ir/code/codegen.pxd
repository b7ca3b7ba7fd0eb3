cdef tuple generate(graph, codegen, str root_module, conventions, commentary)

from fastfx.onnx.proto.wire cimport Cursor


cdef dict read_imports(list entries)
cdef tuple read_value_info(Cursor fields)
cdef list annotated_names(bytes annotation)
cdef object read_sparse(Cursor fields, locate)
cdef bint names_operator(Cursor field) noexcept
cdef tuple function_identity(Cursor function)
cdef tuple called_identity(Cursor node)
cdef str domain_name(bytes domain)
cdef str text(bytes data)

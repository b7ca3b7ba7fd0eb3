from libc.stdint cimport int64_t, uint8_t, uint64_t


cdef enum:
    VARINT = 0
    FIXED64 = 1
    DELIMITED = 2
    FIXED32 = 5


cdef class Span:
    cdef readonly object opener
    cdef readonly int64_t start, size


cdef class Source:
    cdef object file, opener
    cdef bytes window
    cdef int64_t window_start, window_end
    cdef readonly int64_t size

    cdef const uint8_t* at(self, int64_t start, int64_t count) except NULL
    cdef int slide(self, int64_t start, int64_t count) except -1
    cdef bytes read(self, int64_t start, int64_t end)
    cdef object take(self, int64_t start, int64_t end)


cdef class Cursor:
    cdef Source source
    cdef int64_t limit
    # The current field: its tag begins at `start`, and its payload runs from `payload` to `end`.
    cdef int64_t start, payload, end
    cdef uint64_t number, value
    cdef int kind

    cdef bint advance(self) except -1
    cdef uint64_t next_varint(self) except? 0
    cdef bint holds(self, uint64_t number) noexcept
    cdef Cursor enter(self)
    cdef bytes content(self)
    cdef bytes whole(self)
    cdef int append_integers(self, object values) except -1


cdef class Remainder:
    cdef Source source
    cdef list pieces
    cdef int64_t start, end

    cdef int add(self, Cursor field) except -1
    cdef list finish(self)


cdef Cursor scan(Source source, int64_t start, int64_t end)
cpdef bytes integer_field(uint64_t number, int64_t value)
cpdef bytes field(uint64_t number, bytes payload)
cpdef list nest(uint64_t number, list pieces)
cpdef int64_t total_size(list pieces) except -1

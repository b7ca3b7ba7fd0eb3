"""Protobuf's wire format, read through a small window and written as a list of pieces.

Nothing here knows ONNX. What is written is a list of the pieces that `pieces` describes.
"""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.string cimport memcpy

import io
from array import array
from contextlib import nullcontext
from functools import partial

from fastfx.errors import FastfxError

cdef enum:
    WINDOW = 1 << 16
    CHUNK = 1 << 20
    LONGEST_VARINT = 10
    LARGEST_FIELD_NUMBER = (1 << 29) - 1

# Up to this many bytes are cheaper to hold than to read again.
SMALL = 1024


class Malformed(FastfxError):
    """The bytes are not the protobuf message that was expected."""


class Overrun(Malformed):
    """A field goes on past the end of what holds it."""


@cython.final
cdef class Span:
    """A range of a file's bytes. `opener()` is a context manager that gives the binary file."""

    def __init__(self, opener, int64_t start, int64_t size):
        self.opener, self.start, self.size = opener, start, size

    def __len__(self):
        return self.size

    def __eq__(self, other):
        if type(other) is not Span:
            return NotImplemented
        return (self.opener, self.start, self.size) == (other.opener, other.start, other.size)

    def __hash__(self):
        return hash((self.opener, self.start, self.size))

    def chunks(self, int64_t size=CHUNK):
        """Yield the bytes, at most `size` at a time."""
        with self.opener() as file:
            for offset in range(0, self.size, size):
                file.seek(self.start + offset)
                wanted = min(size, self.size - offset)
                chunk = file.read(wanted)
                if len(chunk) < wanted:
                    raise FastfxError(f"{file.name} became shorter while it was being read")
                yield chunk

    def read(self):
        """Return all the bytes."""
        return b"".join(self.chunks(max(self.size, 1)))


@cython.final
cdef class Source:
    """Random access to bytes, or to a buffered binary file that outlives the spans taken of it."""

    def __cinit__(self, content):
        if isinstance(content, bytes):
            self.window = content
            self.size = self.window_end = len(content)
        else:
            self.file, self.window, self.size = content, b"", content.seek(0, io.SEEK_END)

    cdef const uint8_t* at(self, int64_t start, int64_t count) except NULL:
        """Point at `count` bytes. The pointer is borrowed, and valid until the next call."""
        if start < self.window_start or start + count > self.window_end:
            self.slide(start, count)
        return <const uint8_t*>PyBytes_AS_STRING(self.window) + (start - self.window_start)

    cdef int slide(self, int64_t start, int64_t count) except -1:
        self.file.seek(start)
        cdef bytes window = self.file.read(max(count, WINDOW))
        if len(window) < count:
            raise Overrun("the file became shorter while it was being read")
        self.window, self.window_start, self.window_end = window, start, start + len(window)
        return 0

    cdef bytes read(self, int64_t start, int64_t end):
        return PyBytes_FromStringAndSize(<const char*>self.at(start, end - start), end - start)

    cdef object take(self, int64_t start, int64_t end):
        """Return a range as a piece: the bytes if they are few, or else a Span."""
        if end - start < SMALL:
            return self.read(start, end)
        if self.opener is None:
            file = io.BytesIO(self.window) if self.file is None else self.file
            self.opener = partial(nullcontext, file)
        return Span(self.opener, start, end - start)


@cython.final
@cython.freelist(8)
cdef class Cursor:
    """Steps through the fields of one message, without reading their payloads."""

    cdef bint advance(self) except -1:
        """Move to the next field, or return False at the end of the message."""
        if self.end >= self.limit:
            return False
        self.start = self.end
        cdef uint64_t tag = self.next_varint(), length = 0
        self.number, self.kind = tag >> 3, tag & 7
        if not 0 < self.number <= LARGEST_FIELD_NUMBER:
            raise Malformed(f"there is no valid field at byte {self.start:,}")
        if self.kind == DELIMITED:
            length = self.next_varint()
        elif self.kind == FIXED32:
            length = 4
        elif self.kind == FIXED64:
            length = 8
        elif self.kind != VARINT:
            raise Malformed(f"there is no valid field at byte {self.start:,}")
        self.payload = self.end
        if self.kind == VARINT:
            self.value = self.next_varint()
        elif length > <uint64_t>(self.limit - self.end):
            raise Overrun(
                f"the field at byte {self.start:,} has {self.limit - self.end:,} "
                f"of its {length:,} bytes"
            )
        self.end += length
        return True

    cdef uint64_t next_varint(self) except? 0:
        """Read the varint at `end`, and move `end` past it."""
        cdef int64_t available = min(self.limit - self.end, LONGEST_VARINT), i
        cdef const uint8_t* data = self.source.at(self.end, available)
        cdef uint64_t value = 0
        for i in range(available):
            value |= <uint64_t>(data[i] & 0x7F) << (7 * i)
            if data[i] < 0x80:
                self.end += i + 1
                return value
        if available < LONGEST_VARINT:
            raise Overrun(f"the number at byte {self.end:,} is cut short")
        raise Malformed(f"the number at byte {self.end:,} is too long")

    cdef bint holds(self, uint64_t number) noexcept:
        """Tell whether this is the string or message field of that number."""
        return self.number == number and self.kind == DELIMITED

    cdef Cursor enter(self):
        """Return a cursor over the message in this field."""
        return scan(self.source, self.payload, self.end)

    cdef bytes content(self):
        return self.source.read(self.payload, self.end)

    cdef bytes whole(self):
        """Return the field as it was written, tag included."""
        return self.source.read(self.start, self.end)

    cdef int append_integers(self, object values) except -1:
        """Append what this occurrence of a repeated integer field holds, packed or not."""
        cdef Cursor packed
        if self.kind == VARINT:
            values.append(<int64_t>self.value)
        elif self.kind == DELIMITED:
            packed = self.enter()
            while packed.end < packed.limit:
                values.append(<int64_t>packed.next_varint())
        return 0


cdef Cursor scan(Source source, int64_t start, int64_t end):
    """Return a cursor before the first field of the message in a range."""
    cdef Cursor cursor = Cursor.__new__(Cursor)
    cursor.source, cursor.end, cursor.limit = source, start, end
    return cursor


@cython.final
@cython.freelist(8)
cdef class Remainder:
    """Gathers the fields that a reader passes over, to be written back as they are."""

    cdef int add(self, Cursor field) except -1:
        if self.source is None:
            self.source, self.pieces, self.start = field.source, [], field.start
        elif field.start != self.end:
            self.pieces.append(self.source.take(self.start, self.end))
            self.start = field.start
        self.end = field.end
        return 0

    cdef list finish(self):
        """Return the pieces: one for each run of adjacent fields."""
        if self.source is None:
            return []
        self.pieces.append(self.source.take(self.start, self.end))
        return self.pieces


@cython.final
cdef class Message:
    """A message in memory, whose fields are looked up by number."""

    cdef Source source

    def __cinit__(self, bytes data not None):
        self.source = Source(data)

    cdef Cursor fields(self):
        return scan(self.source, 0, self.source.size)

    def integer(self, uint64_t number, default=None):
        """Return an integer field."""
        cdef Cursor cursor = self.fields()
        while cursor.advance():
            if cursor.number == number and cursor.kind == VARINT:
                default = <int64_t>cursor.value
        return default

    def integers(self, uint64_t number):
        """Return a repeated integer field as an array of int64."""
        cdef Cursor cursor = self.fields()
        values = array("q")
        while cursor.advance():
            if cursor.number == number:
                cursor.append_integers(values)
        return values

    def floats(self, uint64_t number):
        """Return the bytes of a repeated float or double field, packed or not."""
        cdef Cursor cursor = self.fields()
        cdef list parts = []
        while cursor.advance():
            if cursor.number == number and cursor.kind != VARINT:
                parts.append(cursor.content())
        return b"".join(parts)

    def string(self, uint64_t number):
        """Return a string or message field, or no bytes if it is absent."""
        values = self.strings(number)
        return values[-1] if values else b""

    def strings(self, uint64_t number):
        """Return a repeated string or message field."""
        cdef Cursor cursor = self.fields()
        cdef list values = []
        while cursor.advance():
            if cursor.holds(number):
                values.append(cursor.content())
        return values

    def without(self, *numbers):
        """Return the message's bytes less some fields."""
        cdef Cursor cursor = self.fields()
        cdef list parts = []
        while cursor.advance():
            if cursor.number not in numbers:
                parts.append(cursor.whole())
        return b"".join(parts)


cdef int put_varint(uint8_t* out, uint64_t value) noexcept:
    """Write into the caller's room for LONGEST_VARINT bytes, and return how many were used."""
    cdef int used = 0
    while value >= 0x80:
        out[used] = <uint8_t>(value | 0x80)
        value >>= 7
        used += 1
    out[used] = <uint8_t>value
    return used + 1


cdef bytes tagged(uint64_t number, int kind, uint64_t value, bytes payload):
    """Return a tag, a varint and a payload, joined."""
    cdef uint8_t[2 * LONGEST_VARINT] head
    cdef int used = put_varint(head, number << 3 | kind)
    used += put_varint(head + used, value)
    cdef Py_ssize_t size = len(payload)
    cdef bytes result = PyBytes_FromStringAndSize(NULL, used + size)
    memcpy(PyBytes_AS_STRING(result), head, used)
    memcpy(PyBytes_AS_STRING(result) + used, PyBytes_AS_STRING(payload), size)
    return result


cpdef bytes integer_field(uint64_t number, int64_t value):
    """Encode an integer field."""
    return tagged(number, VARINT, value, b"")


cpdef bytes field(uint64_t number, bytes payload):
    """Encode a string or message field."""
    return tagged(number, DELIMITED, len(payload), payload)


cpdef list nest(uint64_t number, list pieces):
    """Return the pieces of a field that holds the given ones. A small field is one piece."""
    cdef int64_t size = total_size(pieces)
    if size < SMALL and all_bytes(pieces):
        return [field(number, b"".join(pieces))]
    return [tagged(number, DELIMITED, size, b"")] + pieces


cdef bint all_bytes(list pieces) except -1:
    for piece in pieces:
        if type(piece) is not bytes:
            return False
    return True


cpdef int64_t total_size(list pieces) except -1:
    """Return how many bytes the pieces stand for."""
    cdef int64_t total = 0
    for piece in pieces:
        total += len(piece)
    return total

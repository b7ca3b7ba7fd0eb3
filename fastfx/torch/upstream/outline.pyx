"""Find and fingerprint the definitions in a Python file, without parsing or importing it.

Bytecode and syntax trees change with the Python version, and parsing is slow, so this works on
the text, less its docstrings, comments and blank lines. `install()` reads megabytes this way.
"""

cimport cython
from libc.string cimport memchr

import hashlib
import re
from pathlib import Path

ABSENT = "absent"

cdef object DOCSTRING = re.compile(rb'^ *r?""".*"""$')
cdef object HEADER = re.compile(rb"(class|def) (\w+)|(\w+)(?:\[\w+\]|: .*?)? = ")


@cython.final
cdef class Definition:
    """A function, class or module-level assignment. A property's getter and setter are one."""

    cdef readonly str kind
    cdef readonly list members  # the qualified names of all that a class defines
    cdef bytes text
    cdef list spans  # [first offset, end offset, first line, end line] for each occurrence

    def __cinit__(self, str kind not None, bytes text not None):
        self.kind, self.text, self.spans, self.members = kind, text, [], []

    def has_line(self, number):
        """Tell whether the line of this number belongs to the definition."""
        return any([first <= number < end for _, _, first, end in self.spans])

    @property
    def decorators(self):
        """The first line of each decorator of the first occurrence."""
        found = []
        for line in self.text[self.spans[0][0]:self.spans[0][1]].splitlines():
            line = line.lstrip()
            if line.startswith(b"def "):
                break
            if line.startswith(b"@"):
                found.append(line.decode())
        return found

    @property
    def digest(self):
        """The fingerprint."""
        cdef bytes line
        cdef list lines = []
        for start, end, _, _ in self.spans:
            for line in self.text[start:end].split(b"\n"):
                line = line.rstrip()
                opens_block = lines and (<bytes>lines[-1]).endswith(b":")
                if line and not (opens_block and line.endswith(b'"') and DOCSTRING.match(line)):
                    lines.append(line)
        return hashlib.sha256(b"\n".join(lines)).hexdigest()[:16]


cdef Py_ssize_t end_of_string(const char* source, Py_ssize_t at, Py_ssize_t size) noexcept:
    """Return the offset after the string literal that starts at `at`. `source` ends in a NUL."""
    cdef char quote = source[at]
    cdef bint triple = source[at + 1] == quote and source[at + 2] == quote
    at += 3 if triple else 1
    while at < size:
        if source[at] == c"\\":
            at += 1
        elif not triple and source[at] in (quote, c"\n"):
            return at + (source[at] == quote)
        elif source[at] == quote and source[at + 1] == quote and source[at + 2] == quote:
            return at + 3
        at += 1
    return size


cdef bytes flatten(bytes source):
    """Drop comments, and put each string on one line while later lines keep their numbers."""
    cdef const char* text = source
    cdef Py_ssize_t end, breaks, at = 0, length = 0, size = len(source)
    cdef bytearray buffer = bytearray(3 * size)
    cdef char* out = buffer
    while at < size:
        if text[at] == c"#":
            while at < size and text[at] != c"\n":
                at += 1
        elif text[at] in (c'"', c"'"):
            end, breaks = end_of_string(text, at, size), 0
            while at < end:
                if text[at] == c"\n":
                    out[length], out[length + 1] = c"\\", c"n"
                    length += 1
                    breaks += 1
                else:
                    out[length] = text[at]
                length += 1
                at += 1
            for _ in range(breaks):
                out[length] = c"\n"
                length += 1
        else:
            out[length] = text[at]
            length += 1
            at += 1
    return out[:length]


def outline(path):
    """Return a file's definitions by qualified name. Those inside functions are part of them."""
    cdef bytes text = flatten(Path(path).read_bytes().replace(b"\r\n", b"\n") + b"\n")
    cdef const char* chars = text
    cdef Py_ssize_t start, code, indent, end = -1, number = 0, size = len(text)
    cdef Py_ssize_t body_indent = -1  # deeper lines belong to a function or an assignment
    cdef dict found = {}
    cdef list enclosing = []  # the indent, name, definition and span of each that is open
    decorated_at = None
    while end + 1 < size:
        start = code = end + 1
        line_end = <const char*>memchr(chars + start, c"\n", size - start)
        end = size if line_end == NULL else line_end - chars
        number += 1
        while code < end and chars[code] == c" ":
            code += 1
        indent = code - start
        if code == end or 0 <= body_indent < indent or chars[code] in b")]}":
            continue
        while enclosing and indent <= enclosing[-1][0]:
            span = enclosing.pop()[3]
            span[1], span[3] = start, number
        body_indent = -1
        header = HEADER.match(text, code, end)
        if header and (header[1] or indent == 0):
            first, first_number = decorated_at or (start, number)
            span = [first, size, first_number, number + size]
            enclosing.append((indent, *add_definition(found, enclosing, header, text, span), span))
            decorated_at = None
            body_indent = -1 if header[1] == b"class" else indent
        elif chars[code] == c"@" and decorated_at is None:
            decorated_at = start, number
    return found


cdef tuple add_definition(dict found, list enclosing, header, bytes text, list span):
    name = (enclosing[-1][1] + "." if enclosing else "") + (header[2] or header[3]).decode()
    if name not in found:
        found[name] = Definition((header[1] or b"assignment").decode(), text)
        for outer in enclosing:
            (<Definition>outer[2]).members.append(name)
    (<Definition>found[name]).spans.append(span)
    return name, found[name]


def digest(definitions, qualname):
    """Return the fingerprint of one definition. That a release lacks it is a fingerprint too."""
    return definitions[qualname].digest if qualname in definitions else ABSENT

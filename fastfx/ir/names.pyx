"""Unique node names, the same as torch.fx gives."""

cimport cython
from cpython.object cimport PyObject
from cpython.unicode cimport PyUnicode_1BYTE_DATA, PyUnicode_New
from libc.string cimport memcmp, memcpy

from fastfx.ir.memory cimport prefetch

import re

from fastfx.ir.layout import Unusual


cdef extern from "Python.h":
    ctypedef struct setentry:
        pass

    ctypedef struct PySetObject:
        Py_ssize_t mask
        setentry* table

    bint PyUnicode_IS_ASCII(object text)


cdef enum:
    MAX_DIGITS = 18  # a longer suffix would overflow, and counts as part of the base

cdef list recent_prefixes = [""] * 256
cdef object illegal_run = re.compile("[^0-9A-Za-z_]+")
cdef object word_start = re.compile("(?<=[a-z])(?=[A-Z])")


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Stem:
    """A wish for a name, made legal and split into base and number."""


cdef inline bint is_digit(unsigned char c) noexcept:
    return c'0' <= c <= c'9'


cdef inline bint is_upper(unsigned char c) noexcept:
    return c'A' <= c <= c'Z'


cdef unsigned char is_illegal[128]  # a table, since branches on letters are mispredicted
is_illegal = [not chr(c).isalnum() and c != ord("_") for c in range(128)]


cdef inline unsigned char* characters(str ascii_text) noexcept:
    """Return a string's characters, borrowed from it."""
    return <unsigned char*>PyUnicode_1BYTE_DATA(ascii_text)


cdef str legal_text(str text):
    """Turn each run of characters that no identifier holds into one underscore."""
    cdef Py_ssize_t i, illegal = 0, dots = 0
    cdef unsigned char* chars
    if not PyUnicode_IS_ASCII(text):
        return illegal_run.sub("_", text)
    chars = characters(text)
    for i in range(len(text)):
        illegal += is_illegal[chars[i]]
    if illegal == 0:
        return text
    for i in range(len(text)):
        dots += chars[i] == c'.' and chars[i + 1] != c'.'
    return text.replace(".", "_") if illegal == dots else illegal_run.sub("_", text)


cdef str prefix_of(str text, Py_ssize_t size):
    """Return the start of a name as a string.

    Thousands of names share a few bases, so recent ones are reused, with their hashes.
    """
    cdef unsigned char* chars = characters(text)
    cdef Py_ssize_t slot = (chars[0] * 31 + chars[size // 2] * 7 + chars[size - 1] + size) & 255
    cdef str prefix = <str>recent_prefixes[slot]
    if len(prefix) != size or memcmp(characters(prefix), chars, size):
        recent_prefixes[slot] = prefix = text[:size]
    return prefix


cdef Stem parse_name(str candidate):
    cdef Stem stem = Stem.__new__(Stem)
    cdef str text = legal_text(candidate)
    if not text:
        text = "_unnamed"
    elif is_digit(characters(text)[0]):
        text = "_" + text
    stem.text = stem.base = text
    stem.number = -1
    stem.ordinary = text is candidate or (
        PyUnicode_IS_ASCII(candidate) and not candidate.endswith("\n")
    )

    cdef unsigned char* chars = characters(text)
    cdef Py_ssize_t i, end = len(text), start = end
    while is_digit(chars[start - 1]):
        start -= 1
    if end - start > MAX_DIGITS:
        stem.ordinary = False
    elif 1 < start < end and chars[start - 1] == c'_':
        stem.base = prefix_of(text, start - 1)
        stem.number = 0
        for i in range(start, end):
            stem.number = stem.number * 10 + (chars[i] - c'0')
    return stem


cdef str snake_case(str name):
    cdef Py_ssize_t i
    if PyUnicode_IS_ASCII(name):
        for i in range(len(name)):
            if is_upper(characters(name)[i]):
                break
        else:
            return name
    return word_start.sub("_", name).lower()


cdef str numbered(str base, long long number):
    cdef char digits[24]
    cdef Py_ssize_t i, count = 0, size = len(base)
    if number < 0:
        return f"{base}_{number}"
    while count == 0 or number:
        digits[count] = c'0' + number % 10
        number //= 10
        count += 1
    cdef str name = PyUnicode_New(size + 1 + count, 127)
    cdef unsigned char* chars = characters(name)
    memcpy(chars, characters(base), size)
    chars[size] = c'_'
    for i in range(count):
        chars[size + count - i] = digits[i]
    return name


cdef inline bint add_if_new(set used, str name) except -1:
    cdef Py_ssize_t before = len(used)
    used.add(name)
    return len(used) > before


cdef inline long long last_number(dict counts, str base) except? -1:
    try:
        return counts.get(base, 0)
    except OverflowError:  # only torch.fx's own code stores so large a number
        raise Unusual from None


cdef str claim_name(Stem stem, set used, dict counts, dict reserved, owner):
    """Return the first free name for `stem`, and mark it as used.

    `counts` holds the number last given to each base. A reserved name goes only to the object
    that it is reserved for, if that is `owner`.
    """
    cdef str name = stem.text
    cdef long long number = stem.number
    if number < 0 or not add_if_new(used, name):
        number = last_number(counts, stem.base)
        if name in used or reserved.get(name, owner) is not owner or not add_if_new(used, name):
            while True:
                number += 1
                name = numbered(stem.base, number)
                if add_if_new(used, name):
                    break
    counts[stem.base] = number
    return name


cdef void prefetch_slot(set used, PyObject* name) noexcept:
    """Start to fetch the place where a name, which is borrowed and may be NULL, would be added."""
    cdef PySetObject* table = <PySetObject*><PyObject*>used
    if name != NULL and type(<object>name) is str:
        prefetch(&table.table[<size_t>hash(<object>name) & table.mask])


cdef str propose_name(Stem stem, set used, dict counts, long long* number):
    """Return the name that `claim_name` would most likely give, and start to fetch its slot.

    `number` is set to its suffix, or to -1 if it has none.
    """
    cdef str name = stem.text
    number[0] = stem.number
    if stem.number < 0 and name in used:
        number[0] = last_number(counts, stem.base) + 1
        name = numbered(stem.base, number[0])
    prefetch_slot(used, <PyObject*>name)
    return name


cdef bint claim_proposal(Stem stem, str name, long long number, set used, dict counts) except -1:
    """Return False, having done nothing, if it takes `claim_name` after all."""
    if number < 0 or not add_if_new(used, name):
        return False
    counts[stem.base] = number
    return True

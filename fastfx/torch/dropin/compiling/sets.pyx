"""Unions, intersections and differences of OrderedSets, which fill the search for fusions.

PyTorch's go through `collections.abc`, and hash every element anew, in Python for a dependency.
Copying and merging dicts reuses the hashes.
"""

from torch.utils._ordered_set import OrderedSet

from fastfx.torch.upstream.originals cimport Original, original

cdef Original UNION = original("torch.utils._ordered_set:OrderedSet.__or__")
cdef Original INTERSECTION = original("torch.utils._ordered_set:OrderedSet.__and__")
cdef Original DIFFERENCE = original("torch.utils._ordered_set:OrderedSet.__sub__")
cdef str REASON = "another kind of set"
cdef object Set = OrderedSet


cdef inline bint are_plain(left, right) noexcept:
    return type(left) is Set and type(right) is Set


cdef object set_of(dict elements):
    result = object.__new__(Set)
    result._dict = elements
    return result


def union(left, right):
    if not are_plain(left, right):
        return UNION.because(REASON)(left, right)
    return set_of(left._dict | right._dict)


def intersection(left, right):
    if not are_plain(left, right):
        return INTERSECTION.because(REASON)(left, right)
    # The order is that of the smaller set, and of the right one if they are the same size.
    cdef dict larger = left._dict, smaller = right._dict
    if len(larger) < len(smaller):
        larger, smaller = smaller, larger
    return set_of({element: None for element in smaller if element in larger})


def difference(left, right):
    if not are_plain(left, right):
        return DIFFERENCE.because(REASON)(left, right)
    cdef dict elements = left._dict, removed = right._dict
    if len(elements) <= len(removed):
        return set_of({element: None for element in elements if element not in removed})
    elements = elements.copy()
    for element in removed:
        elements.pop(element, None)
    return set_of(elements)

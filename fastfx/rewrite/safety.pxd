from fastfx.rewrite.facts cimport Facts

cdef set surviving(Facts facts, set calls, list results)
cdef tuple match_obstacle(Facts facts, set calls)
cdef tuple effect_obstacle(Facts facts, Py_ssize_t slot)
cdef Py_ssize_t find_anchor(Facts facts, set calls, list results) except -2
cdef tuple alias_obstacle(Facts facts, set dying, set added, list results, list replacements)

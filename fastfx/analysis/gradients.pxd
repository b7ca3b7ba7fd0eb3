from fastfx.ir.ints cimport Ints
from fastfx.analysis.aliases cimport AliasSets


cdef Ints requiring_gradients(AliasSets storage, rules)

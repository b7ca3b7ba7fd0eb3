"""Declining the folds whose weights would cost more to check on each call than they save."""

from fastfx.ir.ints cimport Ints, leader
from fastfx.ir.layout cimport CALL_MODULE
from fastfx.analysis.aliases cimport group_of
from fastfx.analysis.effects cimport CHECKS
from fastfx.passes.fold.frontier cimport RUNS
from fastfx.passes.fold.propagation cimport (
    CONSTANT, METADATA, PINNED, UNSTORABLE, Propagation, is_leaf,
)


cdef bint decline_unprofitable(Frontier frontier) except -1:
    """Make work that costs less than checking its weights stay, and tell whether there is any."""
    cdef Propagation found = frontier.found
    cdef Ints inside = frontier.constant_part(), read = found.sources_read(inside)
    cdef Py_ssize_t i, component, size = found.flow.size
    cdef Ints checks = Ints(size), gains = Ints(size), declined = Ints(found.storage.groups.size)
    cdef Ints kinds = found.effects.kinds, counted = Ints(size)
    cdef bint any_declined = False
    for i in range(size):
        component = leader(frontier.components, i)
        if read.at[i] and (kinds.at[i] < 0 or not counted.at[kinds.at[i]]):
            if kinds.at[i] >= 0:  # Nodes with one target share one check.
                counted.at[kinds.at[i]] = True
            checks.at[component] += found.check_costs.at[i]
        if inside.at[i] and frontier.fates.at[i] != RUNS:
            gains.at[component] += found.work.at[i]
        if frontier.paid.at[i]:
            # A stored value comes from main memory, where a new one may still be in the cache.
            gains.at[component] -= found.sizes.at[i]
    for i in range(size):
        component = leader(frontier.components, i)
        if found.check_costs.at[i] and checks.at[component] > max(gains.at[component], 0):
            declined.at[group_of(found.storage, i)] = any_declined = True
    if any_declined:
        run_readers(found, declined)
    return any_declined


cdef int run_readers(Propagation found, Ints declined) except -1:
    """Forbid storing what comes from the elements of the alias sets that are `declined`."""
    cdef Py_ssize_t i, k, source
    cdef Ints runs = Ints(found.flow.size)
    for i in range(found.flow.size):
        if not found.states.at[i] & CONSTANT or is_leaf(found.flow, i):
            continue
        runs.at[i] = found.flow.ops[i] == CALL_MODULE and found.check_costs.at[i] and (
            declined.at[group_of(found.storage, i)]
        )
        for k in range(found.flow.input_start[i], found.flow.input_start[i + 1]):
            source = found.flow.inputs[k]
            if runs.at[source] or declined.at[group_of(found.storage, source)]:
                is_view = found.owners.at[source] == found.owners.at[i]
                runs.at[i] |= runs.at[source] or not (is_view or found.states.at[i] & METADATA)
        if not runs.at[i]:
            continue
        found.states.at[i] |= PINNED if found.effects.flags.at[i] & CHECKS else UNSTORABLE
        found.reasons[i] = found.costs.reason
        for k in range(found.storage.write_start.at[i], found.storage.write_start.at[i + 1]):
            source = group_of(found.storage, found.storage.written.at[k])
            found.varies.at[source] = declined.at[source] = True
    return 0

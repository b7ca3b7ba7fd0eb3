"""Why a match must not be rewritten, whatever its rule says.

An *obstacle* is a format string and the node that it speaks of. Nodes go by their slots.
"""

from fastfx.analysis.effects cimport (
    IMPURE, IN_REGION, RANDOM, SETS_MODE, STAYS, UNKNOWN, WRITES, WRITES_STATE,
)
from fastfx.ir.ints cimport leader
from fastfx.rewrite.facts cimport IS_BARRIER, IS_CONSTANT, Facts, Kind


cdef set surviving(Facts facts, set calls, list results):
    """Return the matched calls, other than results, that something outside the match uses."""
    cdef set found = set()
    for slot in calls:
        if slot in results or facts.count_users(slot) == 1:
            continue
        if facts.count_users(slot) > len(calls) + 64:
            found.add(slot)
        elif not all([user in calls or facts.is_idle(user) for user in facts.users(slot)]):
            found.add(slot)
    return found


cdef tuple match_obstacle(Facts facts, set calls):
    """Find what keeps some calls from being replaced as one."""
    cdef Py_ssize_t slot, first = -1, last = -1, inside = 0
    cdef tuple obstacle
    for slot in calls:
        if facts.language.is_pinned(facts.nodes[slot]):
            return "{} must stay as it is", facts.nodes[slot]
        if facts.flags.at[slot] & (IMPURE | IN_REGION):
            if (obstacle := effect_obstacle(facts, slot)) is not None:
                return obstacle
        if first < 0 or facts.barriers.at[slot] < facts.barriers.at[first]:
            first = slot
        if last < 0 or facts.barriers.at[slot] > facts.barriers.at[last]:
            last = slot
    for slot in calls:
        if facts.barriers.at[slot] < facts.barriers.at[last]:
            inside += facts.marks.at[slot] & IS_BARRIER != 0
    if facts.barriers.at[last] - facts.barriers.at[first] > inside:
        between = "a write, a random draw, a change of mode or an unknown call comes after {}"
        return between, facts.nodes[first]
    if len(calls) > 1:
        scope = facts.language.scope(facts.nodes[first])
        for slot in calls:
            if slot != first and facts.language.scope(facts.nodes[slot]) != scope:
                return "{} is in another subgraph", facts.nodes[slot]
    return None


cdef tuple effect_obstacle(Facts facts, Py_ssize_t slot):
    """Find what keeps a rule from removing a call, or from adding it."""
    cdef Py_ssize_t flags = facts.flags.at[slot]
    node = facts.nodes[slot]
    if flags & UNKNOWN:
        return "{} is not known to be pure; `pure=` can vouch for it", node
    if flags & (WRITES | WRITES_STATE | SETS_MODE):
        return "{} changes a tensor or a mode in place", node
    if flags & IN_REGION:
        return "{} runs under a mode, such as autocast", node
    if flags & (RANDOM | STAYS) == RANDOM:
        return "{} draws random numbers", node
    if flags & IMPURE:
        schema = facts.schema_of(<Kind>facts.kinds[slot])
        if schema is None and (normalized := facts.language.normalize(node)) is not None:
            schema = normalized[0]
        if schema is None or not schema.replaceable:
            return "{} has side effects, or is random", node
    return None


cdef Py_ssize_t find_anchor(Facts facts, set calls, list results) except -2:
    """Return the result before which the replacement goes, or -1 if there is no such place.

    It must follow every input of the match, and precede every use of a result. Constant inputs
    that come too late are moved up.
    """
    cdef Py_ssize_t slot, anchor = -1
    inputs = sorted({source for slot in calls for source in facts.inputs(slot)} - calls)
    varying = [slot for slot in inputs if not facts.marks.at[slot] & IS_CONSTANT]
    for slot in results:
        if all([facts.precedes(source, slot) for source in varying]):
            if anchor < 0 or facts.precedes(slot, anchor):
                anchor = slot
    if anchor < 0:
        return -1
    for slot in results:
        for user in facts.users(slot):
            if user not in calls and (user < 0 or facts.precedes(user, anchor)):
                return -1
    return anchor if all([move_up(facts, slot, anchor) for slot in inputs]) else -1


cdef bint move_up(Facts facts, Py_ssize_t slot, Py_ssize_t anchor) except -1:
    """Put a weight before the anchor. Tell whether the node is before it now."""
    if facts.precedes(slot, anchor):
        return True
    if facts.nodes[slot].op != "get_attr":
        return False
    facts.nodes[anchor].prepend(facts.nodes[slot])
    facts.order.at[slot] = facts.order.at[anchor]
    return True


cdef set memory_of(Facts facts, Py_ssize_t slot, set through):
    """Return a value and all that it may alias, going back only through some nodes."""
    cdef set found = {slot}
    cdef list stack = [slot]
    while stack:
        slot = stack.pop()
        for source in facts.aliased(slot) if slot in through else ():
            if source not in found:
                found.add(source)
                stack.append(source)
    return found


cdef inline bint is_written_later(Facts facts, Py_ssize_t slot, Py_ssize_t result) noexcept:
    return facts.last_write.at[leader(facts.groups, slot)] > facts.order.at[result]


cdef tuple alias_obstacle(Facts facts, set dying, set added, list results, list replacements):
    """Find how the program could tell that a replacement shares other memory than the original."""
    cdef Py_ssize_t result, slot, group, returned
    cdef set before, after
    cdef dict owners = {}  # a result that may alias each of the added nodes
    for result, replacement in zip(results, replacements):
        returned = facts.returned.at[leader(facts.groups, result)]
        before = memory_of(facts, result, dying) - dying
        after = memory_of(facts, replacement, added)
        for slot in after if len(results) > 1 else ():
            other = owners.setdefault(slot, result)
            if other != result and are_told_apart(facts, other, result):
                return "two results would share the memory of {}", facts.nodes[slot]
        after -= added
        same_object = facts.language.returned_input(facts.nodes[result]) if before else None
        if same_object is facts.nodes[replacement]:
            continue
        for slot in before | after:
            group = leader(facts.groups, slot)
            if is_written_later(facts, result, result) or is_written_later(facts, slot, result):
                return "the result may share memory with {}, and one is written", facts.nodes[slot]
            if facts.modes.at[slot] != facts.modes.at[result]:
                return "the mode changes between {} and the result", facts.nodes[slot]
            if not returned or (slot in before) == (slot in after):
                continue
            if slot in after and (facts.outside.at[group] or facts.returned.at[group]):
                return "the caller would get the memory of {}, not a copy", facts.nodes[slot]
            if slot in before and (facts.outside.at[group] or returned > 1):
                return "the caller would get a copy of {}, not its memory", facts.nodes[slot]
    return None


cdef bint are_told_apart(Facts facts, Py_ssize_t one, Py_ssize_t other) noexcept:
    """Whether it shows if two values share memory: one is written, or the caller gets both."""
    if is_written_later(facts, one, one) or is_written_later(facts, other, other):
        return True
    one, other = leader(facts.groups, one), leader(facts.groups, other)
    return facts.returned.at[one] > 0 and facts.returned.at[other] > 0

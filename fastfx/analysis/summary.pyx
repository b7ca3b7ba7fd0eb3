"""The effect of calling a whole graph, for dialects whose graphs nest."""

from fastfx.ir.ints cimport Ints
from fastfx.ir.layout cimport OUTPUT, PLACEHOLDER
from fastfx.analysis.effects cimport (
    CHECKS, RANDOM, SETS_MODE, STAYS, UNFOLDABLE, UNKNOWN, Effects, EffectBits,
)
from fastfx.analysis.aliases cimport (
    ESCAPES, HAS_MUTABLE_LITERAL, OF_LITERAL, OF_SOURCE, AliasSets, group_of, is_written, state_of,
)

from fastfx.analysis.dialect import ALL, Effect, Mode


def summarize(graph, dialect, pure=()):
    """Return what a call of `graph` may do. Its arguments are the graph's placeholders."""
    cdef Effects effects = Effects(graph, dialect, pure)
    cdef AliasSets storage = AliasSets(effects)
    cdef Py_ssize_t i, flags = 0, returned = 0, written = 0
    cdef Ints returned_groups = Ints(storage.groups.size)
    cdef bint container = False
    unfoldable = None
    for i in range(effects.flow.size):
        if effects.flow.ops[i] == OUTPUT:
            container = storage.depth_of(effects.flow.args[i], 0) > 1
        elif effects.flow.ops[i] != PLACEHOLDER:
            flags |= effects.flags.at[i]
        if storage.marks.at[i] & ESCAPES:
            returned_groups.at[group_of(storage, i)] = True
            returned |= storage.origins.at[i]
        if is_written(storage, state_of(storage, i)):
            written |= storage.origins.at[state_of(storage, i)]
        if unfoldable is None and effects.flags.at[i] & UNFOLDABLE:
            unfoldable = (<EffectBits>effects.rules[i]).effect.unfoldable
        elif unfoldable is None and storage.marks.at[i] & HAS_MUTABLE_LITERAL:
            unfoldable = "a node inside it has an argument that can be changed"
    aliases, writes = argument_effects(storage, returned_groups)
    mode = Mode.SWITCH if flags & SETS_MODE else Mode.NONE
    # Only an unknown call is taken to reach memory that it was not given.
    reaches_out = returned & (OF_SOURCE | OF_LITERAL) or written & OF_LITERAL
    return Effect(
        aliases=aliases,
        writes=writes,
        writes_state=written & OF_SOURCE != 0,
        random=flags & RANDOM != 0,
        stays=flags & STAYS != 0,
        checks=flags & CHECKS != 0,
        unknown=bool(flags & UNKNOWN or reaches_out),
        mode=Mode.ENTER if effects.open_regions else mode,
        unfoldable=unfoldable,
        container=container,
    )


cdef tuple argument_effects(AliasSets storage, Ints returned_groups):
    """Return the arguments that may be returned and those that may be written."""
    cdef Py_ssize_t i, count = 0
    cdef bint variadic = False
    aliases, writes = [], []
    for i in range(storage.flow.size):
        if storage.flow.ops[i] == PLACEHOLDER:
            name = storage.flow.targets[i]
            variadic |= name.startswith("*")
            if returned_groups.at[group_of(storage, i)]:
                aliases += [count, name]
            if is_written(storage, i):
                writes += [count, name]
            count += 1
    if variadic:
        return ALL if aliases else (), ALL if writes else ()
    return tuple(aliases), tuple(writes)

"""Gather the supported nodes of a graph into partitions that can each be called as one node."""

from cpython.exc cimport PyErr_CheckSignals

from fastfx.ir.flow cimport position
from fastfx.torch.dropin.passes.partition_vertical cimport merge_along_edges
from fastfx.analysis.users cimport Users, integers

cdef enum:
    NONE = -1


class ContestedItemError(RuntimeError):
    """A node has to follow two of its inputs, and they are in different partitions."""


cdef int[::1] _merge_by_depth(Users users, const unsigned char[::1] supported):
    """The leader of each node's partition, when all partitions that can merge do.

    A node's depth is the most times that a path from it steps from an unsupported node to a
    supported one. Nodes of one depth can all share a partition. Nodes of different depths cannot,
    since each has a path through an unsupported node to every lesser depth.
    """
    cdef int[::1] depth = integers(users.count, 0)
    cdef int[::1] leader = integers(users.count, NONE)
    cdef int[::1] leader_at = integers(users.count, NONE)
    cdef int[::1] size_at = integers(users.count, 0)
    cdef int node, edge, user
    for node in reversed(range(users.count)):
        for edge in range(users.first[node], users.first[node + 1]):
            user = users.user[edge]
            depth[node] = max(depth[node], depth[user] + (supported[user] and not supported[node]))
        if supported[node]:
            size_at[depth[node]] += 1
            # The second member is as large as the partition that it joins, and takes it over.
            if size_at[depth[node]] <= 2:
                leader_at[depth[node]] = node
    for node in range(users.count):
        leader[node] = leader_at[depth[node]]
    return leader


cdef bint _is_only_unpacked(Users users, int node, const unsigned char[::1] is_item):
    cdef int edge
    for edge in range(users.first[node], users.first[node + 1]):
        if not is_item[users.user[edge]]:
            return False
    return users.first[node] < users.first[node + 1]


cdef dict _find_owners(Users users, const unsigned char[::1] is_item, int[::1] part):
    """Return the inputs that each item has to follow: those that have no other kind of user."""
    cdef dict owners = {}
    cdef int[::1] final = part.copy()
    cdef int node, edge, item
    for node in range(users.count):
        if not _is_only_unpacked(users, node, is_item):
            continue
        for edge in range(users.first[node], users.first[node + 1]):
            item = users.user[edge]
            if item in owners and final[item] != final[node]:
                names = [users.nodes[index].name for index in (item, owners[item][0], node)]
                raise ContestedItemError(
                    "{} belongs with both {} and {}, which are in different partitions; "
                    "support both of them or neither".format(*names)
                )
            owners.setdefault(item, []).append(node)
            final[item] = final[node]
    return owners


cdef dict _move_items(Users users, const unsigned char[::1] is_item, int[::1] part):
    """Move items to their owners' partitions. Returns those moved, as keys, by their last move.

    All move at once, round after round, so an item of an item may move more than once.
    """
    cdef dict owners = _find_owners(users, is_item, part), moved = {}, moves
    cdef set all_owners = set().union(*owners.values()), unsettled = all_owners
    cdef int node, edge, item
    while unsettled:
        PyErr_CheckSignals()
        moves = {}
        for node in sorted(unsettled):
            for edge in range(users.first[node], users.first[node + 1]):
                if part[users.user[edge]] != part[node]:
                    moves[users.user[edge]] = part[node]
        unsettled = all_owners.intersection(moves)
        for item in moves:
            part[item] = moves[item]
            moved.pop(item, None)
            moved[item] = None
            if len(owners[item]) > 1:
                unsettled.update(owners[item])
    return moved


def propose(
    Users users not None,
    const unsigned char[::1] supported not None,
    const unsigned char[::1] is_item not None,
    bint horizontal,
):
    """The partitions of an ordered graph, by ascending id, as PyTorch's partitioner defines them.

    `supported` and `is_item` have a flag for each node. An item picks an element out of its input,
    and goes wherever that input is if all the input's users are items. Without `horizontal`, only
    nodes that are joined by edges share a partition.

    A partition's id is the number of supported nodes after its leader. It maps its nodes, in graph
    order, to their distance from the end of the graph; items that were moved in follow, with None.
    """
    if not users.ordered:
        raise ValueError("the graph is not in topological order")
    cdef int[::1] leader
    if horizontal:
        leader = _merge_by_depth(users, supported)
    else:
        leader = merge_along_edges(users, supported)

    cdef int[::1] rank = integers(users.count, NONE), part = integers(users.count, NONE)
    cdef int node, seen = 0
    cdef dict partitions = {}
    for node in reversed(range(users.count)):
        if supported[node]:
            rank[node] = seen
            seen += 1
            if leader[node] == node:
                partitions[rank[node]] = {}
    for node in range(users.count):
        if supported[node]:
            part[node] = rank[leader[node]]

    cdef dict moved = _move_items(users, is_item, part)
    for node in range(users.count):
        PyErr_CheckSignals()
        if part[node] != NONE and node not in moved:
            partitions[part[node]][users.nodes[node]] = users.count - 1 - node
    for node in moved:
        if part[node] != NONE:
            partitions[part[node]][users.nodes[node]] = None
    return {key: members for key, members in partitions.items() if members}


def can_fuse(Users users not None, partitions):
    """Whether the partitions are disjoint, in the graph, and leave no cycle once each is a node."""
    cdef int[::1] leader = integers(users.count, NONE), after = integers(users.count, NONE)
    cdef int[::1] waiting = integers(users.count, 0)
    cdef int node, head, edge, target
    for members in partitions:
        head = NONE
        for member in members:
            node = position(users.flow, member)
            if node == NONE or leader[node] != NONE:
                return False
            if head == NONE:
                head = node
            else:
                after[node], after[head] = after[head], node
            leader[node] = head
    for node in range(users.count):
        if leader[node] == NONE:
            leader[node] = node
    for node in range(users.count):
        for edge in range(users.first[node], users.first[node + 1]):
            waiting[leader[users.user[edge]]] += leader[users.user[edge]] != leader[node]

    cdef list ready = [
        node for node in range(users.count) if leader[node] == node and not waiting[node]
    ]
    cdef int done = 0
    while ready:
        node = head = ready.pop()
        while node != NONE:
            done += 1
            for edge in range(users.first[node], users.first[node + 1]):
                target = leader[users.user[edge]]
                if target != head:
                    waiting[target] -= 1
                    if not waiting[target]:
                        ready.append(target)
            node = after[node]
    return users.closed and done == users.count

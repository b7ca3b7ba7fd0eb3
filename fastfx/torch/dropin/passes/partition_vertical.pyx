"""Partitions that grow along edges only: each node joins its users' partitions where it may.

Every node is in a *group*, named by its *leader*; an unsupported node is a group of its own. Two
groups may not merge if a path leads from one to the other through a third. Most of this module
answers that quickly, with a search from both ends that stops as soon as either runs out, inside a
band of `level`s that never rise along an edge.

PyTorch does not see all such paths. A path may enter a group at one member and leave from another,
and PyTorch follows that step only with what it knew when that group last grew. So a path forbids
a merge only if it can be walked backwards in time: after crossing a group, it continues among the
groups as they were at that group's last merge. Nearly every path can, which is cheap to confirm;
`_is_visible` settles the rest from a record of when each merge took place. If PyTorch would
overlook the cycle, `OverlookedCycleError` leaves the graph to it.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.limits cimport INT_MAX

from fastfx.analysis.users cimport Users, integers

from heapq import heappop, heappush

cdef enum:
    NONE = -1


class OverlookedCycleError(Exception):
    """A merge would close a cycle that PyTorch's partitioner does not notice."""


@cython.final
@cython.internal
cdef class _Direction:
    """The edges that leave each group in one direction, and a breadth-first search along them."""

    cdef int[::1] leader
    # The two nodes of each edge.
    cdef int[::1] near
    cdef int[::1] far
    # A linked list of edges for each group. The search drops those that have become internal.
    cdef int[::1] first
    cdef int[::1] last
    cdef int[::1] following

    cdef int search
    cdef int[::1] reached_in
    cdef int[::1] reached_by
    cdef int[::1] queue
    cdef int queued
    cdef int current
    cdef int previous_edge

    def __cinit__(self, int[::1] leader, int[::1] near, int[::1] far):
        cdef Py_ssize_t count = leader.shape[0]
        self.leader, self.near, self.far = leader, near, far
        self.first = integers(count, NONE)
        self.last = integers(count, NONE)
        self.following = integers(near.shape[0], NONE)
        self.reached_in = integers(count, 0)
        self.reached_by = integers(count, NONE)
        self.queue = integers(count, NONE)

    cdef void add(self, int edge):
        cdef int group = self.leader[self.near[edge]]
        if self.first[group] == NONE:
            self.last[group] = edge
        self.following[edge] = self.first[group]
        self.first[group] = edge

    cdef void merge(self, int kept, int absorbed):
        if self.first[absorbed] == NONE:
            return
        if self.first[kept] == NONE:
            self.last[kept] = self.last[absorbed]
        self.following[self.last[absorbed]] = self.first[kept]
        self.first[kept] = self.first[absorbed]

    cdef void start(self, int group):
        self.search += 1
        self.queued = self.current = 0
        self.previous_edge = NONE
        self.reach(group, NONE)

    cdef bint has_reached(self, int group):
        return self.reached_in[group] == self.search

    cdef void reach(self, int group, int edge):
        if not self.has_reached(group):
            self.reached_in[group] = self.search
            self.reached_by[group] = edge
            self.queue[self.queued] = group
            self.queued += 1

    cdef int next_edge(self) except -2:
        """The next edge out of a group that the search has reached, or NONE."""
        cdef int group, edge
        while self.current < self.queued:
            group = self.queue[self.current]
            if self.previous_edge == NONE:
                edge = self.first[group]
            else:
                edge = self.following[self.previous_edge]
            if edge == NONE:
                self.current += 1
                self.previous_edge = NONE
            elif self.leader[self.far[edge]] == group:
                self.drop(group, edge)
            else:
                self.previous_edge = edge
                return edge
        return NONE

    cdef void drop(self, int group, int edge):
        if self.previous_edge == NONE:
            self.first[group] = self.following[edge]
        else:
            self.following[self.previous_edge] = self.following[edge]
        if self.last[group] == edge:
            self.last[group] = self.previous_edge

    cdef list edges_back(self, int group):
        """The edges by which the search came to `group`, the last one first."""
        cdef list edges = []
        while self.reached_by[group] != NONE:
            edges.append(self.reached_by[group])
            group = self.leader[self.near[self.reached_by[group]]]
        return edges

    cdef void label_reached(self, int[::1] labels, int value):
        """Label each group that the search reached, but for the one that it started from."""
        cdef int index
        for index in range(1, self.queued):
            labels[self.queue[index]] = value


@cython.final
@cython.internal
cdef class _Groups:
    cdef Users users
    cdef int[::1] producer
    cdef _Direction down
    cdef _Direction up

    # By node. Members form a list that starts at the leader, and `linked_at` is when a node was
    # linked to the one before it. The groups of any earlier time are therefore runs of that list.
    cdef int[::1] leader
    cdef int[::1] joined_at
    cdef int[::1] before
    cdef int[::1] after
    cdef int[::1] linked_at

    # By leader.
    cdef int[::1] size
    cdef int[::1] last_member
    cdef int[::1] grown_at
    cdef int[::1] level

    cdef int time

    # For `_is_visible`: the number of its present walk, and that walk's queue of nodes.
    cdef int walk, walked, to_walk
    cdef int[::1] trail
    cdef int[::1] visited_in
    cdef int[::1] crossed_in

    def __cinit__(self, Users users not None):
        cdef int count = users.count, node
        self.users = users
        self.producer = integers(users.user.shape[0], NONE)
        self.leader = integers(count, NONE)
        self.joined_at = integers(count, 0)
        self.before = integers(count, NONE)
        self.after = integers(count, NONE)
        self.linked_at = integers(count, 0)
        self.size = integers(count, 1)
        self.last_member = integers(count, NONE)
        self.grown_at = integers(count, 0)
        self.level = integers(count, 0)
        self.trail = integers(count, NONE)
        self.visited_in = integers(count, 0)
        self.crossed_in = integers(count, 0)
        self.down = _Direction(self.leader, self.producer, users.user)
        self.up = _Direction(self.leader, users.user, self.producer)
        for node in range(count):
            self.leader[node] = self.last_member[node] = node

    cdef void add(self, int node):
        """Take in a node whose users have all been added."""
        cdef int edge, below
        for edge in range(self.users.first[node], self.users.first[node + 1]):
            self.producer[edge] = node
            self.down.add(edge)
            self.up.add(edge)
            below = self.level[self.leader[self.users.user[edge]]]
            self.level[node] = max(self.level[node], below + 1)

    cdef int try_to_merge(self, int ours, int theirs) except -1:
        """Merge two groups if that is allowed. Returns the leader of ours, either way."""
        cdef int high = ours, low = theirs
        if self.level[high] < self.level[low]:
            high, low = low, high
        cdef list path = self._find_path(high, low)
        if path is None and self.level[high] == self.level[low]:
            high, low = low, high
            path = self._find_path(high, low)
        if path is None:
            return self._merge(ours, theirs, self._clear_band(high, low))
        if self._is_plainly_visible(path) or self._is_visible(high, low):
            return ours
        raise OverlookedCycleError

    cdef int _merge(self, int kept, int absorbed, int level) except -1:
        if self.size[kept] < self.size[absorbed]:
            kept, absorbed = absorbed, kept
        cdef int node = absorbed
        self.time += 1
        while node != NONE:
            self.leader[node] = kept
            self.joined_at[node] = self.time
            node = self.after[node]
        self.before[absorbed] = self.last_member[kept]
        self.after[self.last_member[kept]] = absorbed
        self.last_member[kept] = self.last_member[absorbed]
        self.linked_at[absorbed] = self.grown_at[kept] = self.time
        self.size[kept] += self.size[absorbed]
        self.level[kept] = level
        self.down.merge(kept, absorbed)
        self.up.merge(kept, absorbed)
        return kept

    cdef list _find_path(self, int source, int target):
        """The edges of a path from `source` to `target` through another group, or None."""
        cdef int edge, group
        self.down.start(source)
        self.up.start(target)
        while True:
            edge = self.down.next_edge()
            if edge == NONE:
                return None
            if self._completes_path(edge, source, target):
                return self._path_through(edge)
            group = self.leader[self.users.user[edge]]
            if group != target and self.level[group] >= self.level[target]:
                self.down.reach(group, edge)

            edge = self.up.next_edge()
            if edge == NONE:
                return None
            if self._completes_path(edge, source, target):
                return self._path_through(edge)
            group = self.leader[self.producer[edge]]
            if group != source and self.level[group] <= self.level[source]:
                self.up.reach(group, edge)

    cdef int _clear_band(self, int source, int target):
        """After a search that found no path, return a level at which the two groups can meet.

        The side that ran out moves what it reached out of the band between them, which also
        spares later searches those groups.
        """
        if self.down.current == self.down.queued:
            self.down.label_reached(self.level, self.level[target] - 1)
            return self.level[target]
        self.up.label_reached(self.level, self.level[source] + 1)
        return self.level[source]

    cdef bint _completes_path(self, int edge, int source, int target):
        cdef int start = self.leader[self.producer[edge]], end = self.leader[self.users.user[edge]]
        if start == source and end == target:
            return False
        return self.down.has_reached(start) and self.up.has_reached(end)

    cdef list _path_through(self, int edge):
        cdef list above = self.down.edges_back(self.leader[self.producer[edge]])
        cdef list below = self.up.edges_back(self.leader[self.users.user[edge]])
        return above[::-1] + [edge] + below

    cdef bint _is_plainly_visible(self, list path):
        """Whether each group that the path crosses has not changed since the one before it grew."""
        cdef int time = INT_MAX, entry = NONE, edge
        for edge in path:
            if entry != NONE and entry != self.producer[edge]:
                if self.grown_at[self.leader[entry]] > time:
                    return False
                time = self.grown_at[self.leader[entry]]
            entry = self.users.user[edge]
        return self.joined_at[entry] <= time

    cdef bint _is_visible(self, int high, int low):
        """Whether any path that leaves the two groups can be walked back to one, as time allows.

        Whatever can be seen from a node at one time can be seen at a later one, so nodes are taken
        latest time first, and once only.
        """
        cdef int bottom = self.level[low], time = INT_MAX, group, edge, node, member
        cdef list crossings = []  # a heap of (negated time, leader then)
        self.walk += 1
        self.walked = self.to_walk = 0
        for group in (high, low):
            self.down.start(group)
            while (edge := self.down.next_edge()) != NONE:
                node = self.users.user[edge]
                if self.leader[node] != high and self.leader[node] != low:
                    self._visit(node, bottom)
        while True:
            while self.walked < self.to_walk:
                node = self.trail[self.walked]
                self.walked += 1
                for edge in range(self.users.first[node], self.users.first[node + 1]):
                    self._visit(self.users.user[edge], bottom)
                if self.crossed_in[node] != self.walk:
                    group = self._leader_at(node, time)
                    if group == high or group == low:
                        return True
                    self._cross(group, time, crossings)
            if not crossings:
                return False
            negated_time, member = heappop(crossings)
            time = -negated_time
            while member != NONE:
                self._visit(member, bottom)
                member = self._member_after(member, time)

    cdef void _visit(self, int node, int bottom):
        if self.visited_in[node] != self.walk and self.level[self.leader[node]] >= bottom:
            self.visited_in[node] = self.walk
            self.trail[self.to_walk] = node
            self.to_walk += 1

    cdef void _cross(self, int group, int time, list crossings):
        """Plan to go on from all that `group` held at `time`, as of its last merge before then."""
        cdef int member = group, grown_at = 0
        self.crossed_in[group] = self.walk
        while (member := self._member_after(member, time)) != NONE:
            self.crossed_in[member] = self.walk
            grown_at = max(grown_at, self.linked_at[member])
        if grown_at:
            heappush(crossings, (-grown_at, group))

    cdef int _leader_at(self, int node, int time):
        if self.joined_at[node] <= time:
            return self.leader[node]
        while self.before[node] != NONE and self.linked_at[node] <= time:
            node = self.before[node]
        return node

    cdef int _member_after(self, int node, int time):
        node = self.after[node]
        return node if node != NONE and self.linked_at[node] <= time else NONE


cdef int[::1] merge_along_edges(Users users, const unsigned char[::1] supported):
    """The leader of each node's group. `users` must be ordered.

    From the last node to the first, each supported one tries the groups of its supported users in
    turn. The larger group keeps its leader, and on a tie the group of the node itself does.
    """
    cdef _Groups groups = _Groups(users)
    cdef int[::1] tried_by = integers(users.count, NONE)
    cdef int node, edge, ours, theirs
    for node in reversed(range(users.count)):
        groups.add(node)
        if not supported[node]:
            continue
        ours = node
        for edge in range(users.first[node], users.first[node + 1]):
            PyErr_CheckSignals()
            theirs = groups.leader[users.user[edge]]
            if supported[theirs] and theirs != ours and tried_by[theirs] != node:
                tried_by[theirs] = node
                ours = groups.try_to_merge(ours, theirs)
    return groups.leader

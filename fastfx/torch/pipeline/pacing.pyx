"""Running the original in place of a route that does not pay. The results are the same.

It is compiled so that such a call costs next to nothing, even in a model of one small operator.
"""

cimport cython

from statistics import median

from torch import is_grad_enabled


cdef enum:
    PATIENCE = 16
    LONGEST_REST = 1024
    CALLS_BEFORE_TRIAL = 256
    TRIAL_CALLS = 16
    FIRST_VERDICT_CALLS = 512
    CLEAR_SPEEDUP = 2


@cython.final
cdef class Pacer:
    """Decides which calls run the original at once. Threads that race only change its timing.

    Looking for a fold costs a little, so after many calls that had no use for one, ever fewer
    look. A call's checks may cost more than its fold saves, which only a stopwatch can tell: from
    time to time a warm route takes turns with the original, and the faster goes on.

    Attributes:
        is_route_slower: Whether the last such trial went against the route.
    """

    cdef readonly bint is_route_slower
    cdef long long idle_calls, rest, calls_to_trial, verdict_calls
    cdef list seconds

    def __cinit__(self):
        self.calls_to_trial, self.verdict_calls = CALLS_BEFORE_TRIAL, FIRST_VERDICT_CALLS
        self.seconds = []

    cpdef bint rests(self) noexcept:
        """Tell whether this call is to run the original."""
        if self.rest <= 0:
            return False
        self.rest -= 1
        self.idle_calls += self.idle_calls > 0
        return True

    def count(self, *, bint was_folded):
        """Note whether a call that looked for a fold had a use for one."""
        self.idle_calls = 0 if was_folded else self.idle_calls + 1
        self.rest = min(self.idle_calls - PATIENCE, <long long>LONGEST_REST)
        self.calls_to_trial -= self.idle_calls < PATIENCE  # Those between folded calls count too.

    def warm_up(self):
        """Note that the route has just compiled something, and time it once it is warm again."""
        self.calls_to_trial, self.seconds = PATIENCE, []

    def is_on_trial(self):
        """Tell whether this call is to be timed."""
        return self.calls_to_trial <= 0

    def is_originals_turn(self):
        """Tell whether a trial now wants to time the original."""
        return len(self.seconds) % 2 == 1

    def time(self, double seconds):
        """Note how long a call of a trial took. One whose outcome is clear ends early."""
        if not self.is_on_trial():
            return
        self.seconds = times = [*self.seconds, seconds]
        route, original = times[::2], times[1::2]
        is_clear = len(original) > 1 and min(original) > CLEAR_SPEEDUP * max(route)
        if is_clear or len(times) >= TRIAL_CALLS:
            self.decide(median(route) > median(original))

    cdef void decide(self, bint is_route_slower) noexcept:
        self.is_route_slower, self.seconds = is_route_slower, []
        if is_route_slower:
            self.rest = self.verdict_calls
        else:
            self.calls_to_trial = self.verdict_calls
        self.verdict_calls *= 2


@cython.final
cdef class Pacers:
    """A `Pacer` for each grad mode and training mode of a model, given its `__dict__`.

    Attributes:
        latest: The one for the modes of the last call.
    """

    cdef readonly Pacer latest
    cdef dict members
    cdef list pacers

    def __cinit__(self, dict members not None):
        self.members, self.pacers = members, [Pacer() for _ in range(4)]
        self.latest = self.pacers[0]

    def rests(self):
        """Tell whether this call is to run the original, and make its pacer the latest."""
        cdef bint has_gradients = is_grad_enabled(), trains = self.members.get("training") is True
        self.latest = <Pacer>self.pacers[2 * has_gradients + trains]
        return self.latest.rests()

"""Running the original in place of a route that does not pay. The results are the same."""

from __future__ import annotations

from statistics import median

_PATIENCE = 16
_LONGEST_REST = 64
_CALLS_BEFORE_TRIAL = 256
_TRIAL_CALLS = 16
_FIRST_VERDICT_CALLS = 512
_TOLERATED_SLOWDOWN = 1.05
_CLEAR_SPEEDUP = 2


class Pacer:
    """Decides which calls run the original at once. Threads that race only change its timing.

    Looking for a fold costs a little, so after many calls that had no use for one, ever fewer
    look. A call's checks may cost more than its fold saves, which only a stopwatch can tell: from
    time to time a warm route takes turns with the original, and the faster goes on.

    Attributes:
        is_route_slower: Whether the last such trial went against the route.
    """

    def __init__(self) -> None:
        self.is_route_slower = False
        self._idle_calls = self._rest = 0
        self._calls_to_trial, self._verdict_calls = _CALLS_BEFORE_TRIAL, _FIRST_VERDICT_CALLS
        self._seconds: list[float] = []

    def rests(self) -> bool:
        """Tell whether this call is to run the original."""
        self._rest -= 1
        return self._rest >= 0

    def count(self, *, was_folded: bool) -> None:
        """Note whether a call that looked for a fold had a use for one."""
        self._idle_calls = 0 if was_folded else self._idle_calls + 1
        self._rest = min(self._idle_calls - _PATIENCE, _LONGEST_REST)
        self._calls_to_trial -= was_folded

    def warm_up(self) -> None:
        """Note that the route has just compiled something, and time it once it is warm again."""
        self._calls_to_trial, self._seconds = _PATIENCE, []

    def is_on_trial(self) -> bool:
        """Tell whether this call is to be timed."""
        return self._calls_to_trial <= 0

    def is_originals_turn(self) -> bool:
        """Tell whether a trial now wants to time the original."""
        return len(self._seconds) % 2 == 1

    def time(self, seconds: float) -> None:
        """Note how long a call of a trial took. One whose outcome is clear ends early."""
        if not self.is_on_trial():
            return
        self._seconds = times = [*self._seconds, seconds]
        route, original = times[::2], times[1::2]
        is_clear = len(original) > 1 and min(original) > _CLEAR_SPEEDUP * max(route)
        if is_clear or len(times) >= _TRIAL_CALLS:
            self._decide(median(route) > _TOLERATED_SLOWDOWN * median(original))

    def _decide(self, is_route_slower: bool) -> None:
        self.is_route_slower, self._seconds = is_route_slower, []
        if is_route_slower:
            self._rest = self._verdict_calls
        else:
            self._calls_to_trial = self._verdict_calls
        self._verdict_calls *= 2

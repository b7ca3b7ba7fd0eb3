"""Put off full collections while a job runs, for as long as little memory is at stake.

A full collection walks every object of torch and of the model, and a trace keeps nearly all that it
allocates. Young collections, which find most of its garbage, go on as usual.
"""

import gc
import resource
import sys
import threading
from typing import Any

# The thresholds of the middle and the oldest generation. With fewer collections of the middle one,
# fewer short-lived objects grow old, and so fewer full collections are due after the job.
_DEFERRING = [64, 2**31 - 1]
# CPython itself lets the heap grow by a quarter of its objects, which with torch is about this.
_SLACK = 64 << 20
_SHARE_OF_PEAK = 0.08


def _peak_bytes() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak << 10


class Deferral:
    """A context manager for jobs, which may nest and may run on several threads."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._jobs = 0
        self._limit = 0
        self._usual: list[int] = []

    def __enter__(self) -> None:
        with self._lock:
            self._jobs += 1
            if self._jobs == 1:
                self._defer()
                gc.callbacks.append(self._after_collection)

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._jobs -= 1
            if self._jobs == 0:
                gc.callbacks[:] = [each for each in gc.callbacks if each != self._after_collection]
                self._resume()

    def _defer(self) -> None:
        if not gc.get_threshold()[2]:
            return  # An incremental collector, as in Python 3.14.0, makes no full collections.
        peak = _peak_bytes()
        self._limit = peak + _SLACK + int(peak * _SHARE_OF_PEAK)
        young, *older = gc.get_threshold()
        if older != _DEFERRING:
            self._usual = older
            gc.set_threshold(young, *_DEFERRING)

    def _resume(self) -> None:
        young, *older = gc.get_threshold()
        if older == _DEFERRING:  # Otherwise the program has set its own in the meantime.
            gc.set_threshold(young, *self._usual)

    def _after_collection(self, phase: str, details: dict[str, Any]) -> None:
        if phase != "stop" or not self._jobs:
            return
        if details["generation"] == 2:
            self._defer()
        elif _peak_bytes() > self._limit:
            self._resume()


job = Deferral()

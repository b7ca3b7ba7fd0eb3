"""Sample the main thread, to tell which of PyTorch's subsystems a program spends its time in."""

import atexit
import gc
import os
import sys
import threading
import time
from collections import defaultdict
from functools import cache
from types import FrameType

from fastfx.torch.dropin.switch import status

_INTERVAL = 0.002
_COLLECTOR = "garbage collector"
_REST = "the program's own code, and operators"
# The first prefix that fits a module's name decides.
_SUBSYSTEMS = {
    "pytree": ("torch.utils._pytree",),
    "proxy and functional modes": (
        "torch.fx.experimental.proxy_tensor",
        "torch._subclasses.functional_tensor",
    ),
    "fake tensors and decompositions": (
        *("torch._subclasses", "torch._refs", "torch._prims", "torch._decomp"),
        "torch._meta_registrations",
    ),
    "symbolic shapes": ("sympy", "torch.fx.experimental.sym", "torch.utils._sympy"),
    "torch.fx": ("torch.fx", "fastfx.torch"),
    "export": ("torch.export", "torch._export"),
    "Dynamo": ("torch._dynamo",),
    "AOTAutograd": ("torch._functorch",),
    "Inductor": ("torch._inductor",),
    "ONNX export": ("torch.onnx", "onnx"),
    "ExecuTorch": ("executorch",),
}


@cache
def _subsystem_of_module(name: str) -> str | None:
    return next((title for title, names in _SUBSYSTEMS.items() if name.startswith(names)), None)


def _subsystem(frame: FrameType | None) -> str:
    """Return the innermost subsystem on a stack. Whatever an import runs counts as importing."""
    found = None
    while frame is not None:
        if frame.f_code.co_filename == "<frozen importlib._bootstrap>":
            return "imports"
        found = found or _subsystem_of_module(str(frame.f_globals.get("__name__")))
        frame = frame.f_back
    return found or _REST


class Profiler:
    """Adds up the main thread's seconds by subsystem, from now until `stop`."""

    def __init__(self) -> None:
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._collecting = self._collection_began = 0.0
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._sample, name="fastfx profiler", daemon=True)
        gc.callbacks.append(self._time_collection)
        self._thread.start()

    def _time_collection(self, phase: str, _: dict[str, int]) -> None:
        if phase == "start":
            self._collection_began = time.perf_counter()
        else:
            self._collecting += time.perf_counter() - self._collection_began

    def _sample(self) -> None:
        main = threading.main_thread().ident or 0
        last = time.perf_counter()
        while not self._stopped.wait(_INTERVAL):
            now = time.perf_counter() - self._collecting
            self._seconds[_subsystem(sys._current_frames().get(main))] += now - last
            last = now

    def stop(self) -> str:
        """Stop sampling, and return the table."""
        self._stopped.set()
        self._thread.join()
        gc.callbacks.remove(self._time_collection)
        seconds = {**self._seconds, _COLLECTOR: self._collecting}
        total = sum(seconds.values()) or 1.0
        rows = sorted(seconds.items(), key=lambda row: -row[1])
        lines = [f"  {spent:8.2f} s {spent / total:4.0%}  {name}" for name, spent in rows]
        return "\n".join(["fastfx: time since torch was imported", *lines])


def report_at_exit() -> None:
    """Print the times and the hand-overs as this process ends. A fork of it prints nothing."""
    profiler, process = Profiler(), os.getpid()

    @atexit.register
    def report() -> None:
        if os.getpid() == process:
            print(profiler.stop(), status().handover_table(), sep="\n", file=sys.stderr)

"""Threads that write to a weight while others fold. A fault may be a crash, so it is a program."""

import itertools
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch

import fastfx
from tests.torch.helpers import model, weight


def together(*works):
    barrier = threading.Barrier(len(works))

    @torch.no_grad()
    def start(work):
        barrier.wait()
        return work()

    with ThreadPoolExecutor(len(works)) as pool:
        return list(pool.map(start, works))


def writer_during_folds(seconds):
    """Calls that overlap a write may see part of it. Calls after it must see all of it."""
    deadline, steps = time.monotonic() + seconds, torch.rand(750, 750)
    for alias in itertools.cycle([lambda w: w, lambda w: w.data]):
        if time.monotonic() > deadline:
            return
        module = model(lambda self, x: x + self.w.exp().sum().log(), w=weight(750, 750))
        folded, done = fastfx.fold_constants(module), threading.Event()

        def write(module=module, done=done, alias=alias):
            try:
                alias(module.w).addmm_(steps, steps, alpha=0.001)
            finally:
                done.set()

        def call(folded=folded, done=done):
            while not done.is_set():
                folded(0.0)

        together(write, call, call)
        assert torch.equal(folded(0.0), module(0.0))


if __name__ == "__main__":
    torch.set_num_threads(2)
    sys.setswitchinterval(1e-5)
    with torch.no_grad():
        writer_during_folds(float(sys.argv[1]))

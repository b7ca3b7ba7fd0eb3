"""Threads against the marks on weights. A fault may be a crash, so tests run this as a program."""

import functools
import itertools
import operator
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import fx, nn
from torch.nn import functional

import fastfx
from tests.folding.helpers import Squared, model, weight

SIZE = 160


def together(*works):
    barrier = threading.Barrier(len(works))

    @torch.no_grad()
    def start(work):
        barrier.wait()
        return work()

    with ThreadPoolExecutor(len(works)) as pool:
        return list(pool.map(start, works))


def readers(seconds):
    """Some kernels ask for a writable address though they only read, and so clear the mark."""

    def forward(self, x):
        return functional.conv2d(x, self.w) + self.w.sum()

    module, x = model(forward, w=weight(48, 48, 3, 3)), torch.randn(2, 48, 3, 3)
    expected, deadline = module(x), time.monotonic() + seconds

    def call(make):
        while time.monotonic() < deadline:
            assert torch.equal(make()(x), expected)

    def clear():
        while time.monotonic() < deadline:
            assert module.w.sum() == total
            module.w.data.add_(0)

    total = module.w.sum()
    together(
        *[lambda: call(lambda: fastfx.fold_constants(module))] * 2,
        *[lambda: call(lambda: module)] * 2,
        clear,
    )


def clearers(seconds):
    """Two threads run down the same weights, so they soon clear one mark at the same moment."""

    weights = {f"w{index}": weight(130 * 130) for index in range(2000)}
    graph = fx.Graph()
    x = graph.placeholder("x")
    firsts = [graph.call_function(operator.getitem, (graph.get_attr(w), 0)) for w in weights]
    total = graph.call_function(torch.stack, (firsts,))
    graph.output(graph.call_function(operator.add, (x, total)))
    module, deadline = fx.GraphModule(weights, graph), time.monotonic() + seconds
    while time.monotonic() < deadline:
        folded = fastfx.fold_constants(module)
        assert folded.report.bytes_added < 1 << 20
        cells = [[w.data[at : at + 1] for w in weights.values()] for at in range(2)]
        together(*[functools.partial(torch._foreach_add_, own, 1) for own in cells])
        del cells
        assert torch.equal(folded(0.0), module(0.0))
        del folded


def parallel_writers():
    """A kernel that runs on several threads is the first to write to a marked weight."""
    rows, x = torch.arange(SIZE * 2), torch.randn(SIZE * 2, SIZE * 2)
    writes = [
        lambda w: w.add_(1),
        lambda w: w.copy_(x.t()),
        lambda w: w.index_add_(0, rows, x),
        lambda w: w.index_copy_(0, rows, x),
        lambda w: w.index_put_((rows,), x, accumulate=True),
        lambda w: w.scatter_add_(0, rows.expand_as(w), x),
        lambda w: w.add_(x.to_sparse(1)),
        lambda w: w.add_(x.to_sparse()),
        lambda w: w.view(4, SIZE, SIZE).baddbmm_(x.view(4, SIZE, SIZE), x.view(4, SIZE, SIZE)),
        lambda w: w.tril_(),
        lambda w: torch.cat([x[:SIZE], x[SIZE:]], out=w),
        lambda w: torch.index_select(x, 0, rows, out=w),
        lambda w: torch.embedding_renorm_(w, rows, 1.0, 2.0),
        lambda w: nn.init.normal_(w),
    ]
    for write in writes:
        module = Squared(SIZE * 2)
        folded = fastfx.fold_constants(module)
        folded(x)
        write(module.w)
        assert torch.equal(folded(x), module(x))


def writer_during_folds(seconds):
    """Calls that overlap a write may see part of it. Calls after it must see all of it."""
    deadline, steps = time.monotonic() + seconds, torch.rand(700, 700)
    for alias in itertools.cycle([lambda w: w, lambda w: w.data]):
        if time.monotonic() > deadline:
            return
        module = model(lambda self, x: x + self.w.sum(), w=weight(700, 700))
        folded, done = fastfx.fold_constants(module), threading.Event()

        def write(module=module, done=done, alias=alias):
            try:
                alias(module.w).addmm_(steps, steps)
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
        parallel_writers()
        for stress in (clearers, readers, writer_during_folds):
            stress(float(sys.argv[1]))

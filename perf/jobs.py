"""Race one whole job with the switch off and on, and print JSON: python -m perf.jobs JOB MODEL

Each run is a fork of a process that has imported everything and built the model, so no cache is
warm, and `install()` is timed. Both sides run at once on one core, where they meet the same drift
in the host's speed. Time is the process's CPU time, which leaves out Inductor's C++ compiler.
"""

import gc
import hashlib
import json
import logging
import multiprocessing
import os
import resource
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import networkx  # noqa: F401 - AOTAutograd's partitioner would import it in the middle of a job
import torch
from torch import Tensor, nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.utils import run_and_get_code
from torch.export import Dim

import fastfx
from perf.graphs import bert, llama, resnet

# A job returns a function that gives its output as text. That is called once the clock has stopped.
Output = Callable[[], object]


def listing(module: Any) -> str:
    return module.print_readable(print_output=False, include_stride=True)


def export(model: nn.Module, x: Tensor) -> Output:
    return partial(listing, torch.export.export(model, (x,)).graph_module)


def decompose(model: nn.Module, x: Tensor, dynamic_shapes: Any = None) -> Output:
    program = torch.export.export(model, (x,), dynamic_shapes=dynamic_shapes).run_decompositions()
    result = program.module()(x)
    return lambda: (listing(program.graph_module), program.range_constraints, result.tolist())


def dynamic(model: nn.Module, x: Tensor) -> Output:
    batch = torch.cat([x, x])
    return decompose(model, batch, [[Dim.AUTO] * batch.dim()])


def train(model: nn.Module, x: Tensor) -> Output:
    graphs = []

    def record(graph: Any, _: Any) -> Any:
        graphs.append(graph)
        return make_boxed_func(graph)

    backend = aot_autograd(fw_compiler=record, partition_fn=min_cut_rematerialization_partition)
    total = torch.compile(model, backend=backend)(x).sum()
    if total.requires_grad:
        total.backward()
    return lambda: (list(map(listing, graphs)), total.item())


@torch.no_grad()
@torch._inductor.config.patch(fx_graph_cache=False, compile_threads=1)
@torch._functorch.config.patch(enable_autograd_cache=False)
def inductor(model: nn.Module, x: Tensor) -> Output:
    result, sources = run_and_get_code(torch.compile(model), x)
    return lambda: (result.tolist(), [s for s in "".join(sources).splitlines() if "#" not in s])


def onnx(model: nn.Module, x: Tensor) -> Output:
    program = torch.onnx.export(model, (x,), optimize=False, verbose=False)
    assert program is not None
    return lambda: [(node.name, node.op_type) for node in program.model.graph]


def executorch(model: nn.Module, x: Tensor) -> Output:
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    with torch.no_grad():
        program = torch.export.export(model, (x,))
    lowered = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    return partial(bytes, lowered.to_executorch().buffer)


JOBS = {
    job.__name__: job for job in (export, decompose, dynamic, train, inductor, onnx, executorch)
}


class FirstOutput(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)[0]


def build(name: str) -> tuple[nn.Module, Tensor]:
    """Return the model that a name such as `llama-8` stands for, and an input."""
    architecture, _, depth = name.partition("-")
    model, x = {"llama": llama, "bert": bert, "resnet": resnet}[architecture](int(depth))
    return FirstOutput(model).eval(), x


class Run(NamedTuple):
    seconds: float
    peak_bytes: int
    digest: str


def run(work: Callable[[], Output], switch: bool, pipe: Connection) -> None:
    gc.collect()
    start = time.process_time()
    if switch:
        fastfx.install()
    output = work()
    seconds = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    fastfx.uninstall()
    pipe.send(Run(seconds, peak, hashlib.sha256(repr(output()).encode()).hexdigest()))


def start(work: Callable[[], Output], switch: bool) -> Connection:
    receiver, sender = multiprocessing.Pipe(duplex=False)
    with sender:
        multiprocessing.get_context("fork").Process(target=run, args=(work, switch, sender)).start()
    return receiver


def race(job: str, model: str) -> dict[str, Any]:
    """Run the job once with the switch off, and meanwhile as often as it fits with it on."""
    # A tiny job first, for PyTorch's lazy imports. Autograd's threads would forbid a fork.
    JOBS[job](FirstOutput(nn.Linear(2, 3)).eval().requires_grad_(False), torch.ones(2, 4, 2))
    torch.compiler.reset()
    work = partial(JOBS[job], *build(model))
    stock_pipe, ours = start(work, False), []
    while not (ours and stock_pipe.poll()):
        ours.append(start(work, True).recv())
    stock = stock_pipe.recv()
    return {
        "peer_seconds": stock.seconds,
        "seconds": statistics.mean(each.seconds for each in ours),
        "peer_peak_bytes": stock.peak_bytes,
        "peak_bytes": max(each.peak_bytes for each in ours),
        "identical": all(each.digest == stock.digest for each in ours),
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    print(json.dumps(race(*sys.argv[1:])))

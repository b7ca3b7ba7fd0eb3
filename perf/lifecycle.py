"""One graph's whole life, timed by stage: python -m perf.lifecycle SHAPE SIZE"""

import copy
import gc
import json
import pickle
import resource
import sys
import time

import fastfx
from fastfx import passes
from tests.passes import shapes


def peak_bytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def live(build, size):
    seconds = {}

    def stage(name, work, *args):
        start = time.perf_counter()
        result = work(*args)
        seconds[name] = time.perf_counter() - start
        return result

    graph = stage("build", build, size)
    stage("sort", passes.sort_topologically, graph)
    duplicate = stage("copy", copy.deepcopy, graph)
    stage("lint", graph.lint)
    stage("code", graph.python_code, "self")
    stage("pickle", pickle.dumps, graph)
    module = fastfx.GraphModule({"w": 1}, duplicate)
    assert stage("fold", passes.fold_constants, module)
    stage("prune", passes.eliminate_dead_code, module)
    del graph, duplicate, module
    stage("free", gc.collect)
    return seconds


if __name__ == "__main__":
    build, size = getattr(shapes, sys.argv[1]), int(sys.argv[2])
    live(build, 100)
    idle = peak_bytes()
    print(json.dumps({"stages": live(build, size), "peak_bytes": peak_bytes() - idle}))

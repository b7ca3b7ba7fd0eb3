"""Time and memory up to a million nodes, each in a process of its own."""

import json
import subprocess
import sys
from functools import cache

import pytest

from tests.passes.shapes import SHAPES

# A child's peak memory starts at its parent's, so a shell stands between.
COMMAND = ["sh", "-c", '"$@"; exit $?', "sh", sys.executable, "-m", "perf.lifecycle"]
SIZES = [10_000, 100_000, 1_000_000]
# The small sizes run on either side of the largest, so that a slow spell falls on all alike.
TURNS = [10_000, 100_000, 10_000, 1_000_000, 100_000, 10_000]


@cache
def runs_by_size(shape):
    runs = {size: [] for size in SIZES}
    for size in TURNS:
        runs[size].append(json.loads(subprocess.check_output([*COMMAND, shape, str(size)])))
    return runs


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("shape", [shape.__name__ for shape in SHAPES])
def test_lifecycle(benchmark, shape, size):
    benchmark.group = "scaling"
    runs = benchmark.pedantic(runs_by_size, (shape,), rounds=1)[size]
    benchmark.extra_info.update(
        shape=shape,
        size=size,
        stages={name: min(run["stages"][name] for run in runs) for name in runs[0]["stages"]},
        peak_bytes=min(run["peak_bytes"] for run in runs),
    )

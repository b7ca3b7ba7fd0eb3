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
ROUNDS = 3


@cache
def runs_by_size(shape):
    """The sizes take turns, so that a slow spell of the machine does not fall on one alone."""
    runs = {size: [] for size in SIZES}
    for size in SIZES * ROUNDS:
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

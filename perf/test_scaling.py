"""Time and memory up to a million nodes, each in a process of its own."""

import json
import subprocess
import sys

import pytest

from tests.passes.shapes import SHAPES

# A child's peak memory starts at its parent's, so a shell stands between.
COMMAND = ["sh", "-c", '"$@"; exit $?', "sh", sys.executable, "-m", "perf.lifecycle"]


@pytest.mark.parametrize("size", [10_000, 100_000, 1_000_000])
@pytest.mark.parametrize("shape", [shape.__name__ for shape in SHAPES])
def test_lifecycle(benchmark, shape, size):
    runs = []

    def run():
        runs.append(json.loads(subprocess.check_output([*COMMAND, shape, str(size)])))

    benchmark.group = "scaling"
    benchmark.pedantic(run, rounds=2)
    best = min(runs, key=lambda each: sum(each["stages"].values()))
    benchmark.extra_info.update(best, shape=shape, size=size)

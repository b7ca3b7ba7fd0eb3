"""Race a `fastfx` command against another ONNX tool: file to file, as whole processes.

Each row also records both sides' peak memory, and how many nodes they left.
"""

import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime as ort
import pytest

ONNXSLIM = "import sys, onnxslim; onnxslim.slim(sys.argv[1], sys.argv[2])"
ONNXSIM = """
import sys, onnx, onnxsim
onnx.save(onnxsim.simplify(sys.argv[1])[0], sys.argv[2])
"""

# A child's peak memory starts at its parent's, so a small process stands between.
LAUNCHER = """
import os, sys
_, status, usage = os.wait4(os.spawnv(os.P_NOWAIT, sys.executable, sys.argv[1:]), 0)
print(usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
sys.exit(status != 0)
"""


class SavedModel(NamedTuple):
    name: str
    path: Path
    feeds: dict
    output: np.ndarray


def first_output(path, feeds):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(str(path), options).run(None, feeds)[0]


def saved(name, save, feeds, tmp_path_factory):
    """Yield a SavedModel for a fixture, and then delete its file."""
    save(path := tmp_path_factory.mktemp("onnx") / "model.onnx")
    yield SavedModel(name, path, feeds, first_output(path, feeds))
    path.unlink()


def race_tools(race, benchmark, command, model, peer, script, folder, rounds):
    """Race `fastfx <command>` against a script that uses the package `peer`."""
    pytest.importorskip(peer)
    target = folder / "result.onnx"
    verified = set()

    def side(prefix, *arguments):
        words = [sys.executable, "-S", "-c", LAUNCHER, sys.executable, *arguments]
        return lambda: lambda: (prefix, subprocess.check_output([*words, model.path, target]))

    def digest(result):
        prefix, printed = result
        benchmark.extra_info[f"{prefix}peak_bytes"] = int(printed.split()[-1])
        if prefix not in verified:
            verified.add(prefix)
            benchmark.extra_info[f"{prefix}nodes"] = len(onnx.load(target).graph.node)
            np.testing.assert_allclose(first_output(target, model.feeds), model.output, atol=1e-4)
        target.unlink()

    theirs, ours = side("peer_", "-c", script), side("", "-m", "fastfx", command)
    race(f"{command} ONNX {model.name}", peer, theirs, ours, digest, rounds=rounds)

"""`fastfx fold` against other ONNX tools: file to file, as whole processes, with peak memory.

The peers do more than fold, so each row also records how many nodes each side left.
"""

import importlib.util
import subprocess
import sys

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")
ort = pytest.importorskip("onnxruntime")

from perf import onnx_models  # noqa: E402

PEERS = {
    "onnxruntime": """
import sys, onnxruntime as ort
options = ort.SessionOptions()
options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
options.optimized_model_filepath = sys.argv[2]
ort.InferenceSession(sys.argv[1], options, providers=["CPUExecutionProvider"])
""",
    "onnxscript": """
import sys, onnx_ir, onnxscript.optimizer
model = onnx_ir.load(sys.argv[1])
onnxscript.optimizer.fold_constants(model)
onnxscript.optimizer.remove_unused_nodes(model)
onnx_ir.save(model, sys.argv[2])
""",
    "onnxslim": "import sys, onnxslim; onnxslim.slim(sys.argv[1], sys.argv[2])",
    "onnxsim": """
import sys, onnx, onnxsim
onnx.save(onnxsim.simplify(sys.argv[1])[0], sys.argv[2])
""",
}

# A child's peak memory starts at its parent's, so a small process stands between.
LAUNCHER = """
import os, sys
_, status, usage = os.wait4(os.spawnv(os.P_NOWAIT, sys.executable, sys.argv[1:]), 0)
print(usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
sys.exit(status != 0)
"""

IDS = np.arange(24).reshape(2, 12)
MODELS = {
    "BERT-base": (onnx_models.save_bert, {"ids": IDS, "mask": np.ones_like(IDS)}),
    "50,000 nodes": (onnx_models.save_many_nodes, {"x": np.float32([0.1, 0.2, 0.3, 0.4])}),
}


def outputs(path, feeds):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(str(path), options).run(None, feeds)[0]


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    """A model's name, its file, feeds for it, and its output."""
    save, feeds = MODELS[request.param]
    save(path := tmp_path_factory.mktemp("onnx") / "model.onnx")
    yield request.param, path, feeds, outputs(path, feeds)
    path.unlink()


@pytest.mark.parametrize("peer", PEERS)
def test_fold_file(race, benchmark, model, peer, tmp_path):
    if importlib.util.find_spec(peer) is None:
        pytest.skip(f"{peer} is not installed")
    name, source, feeds, expected = model
    target = tmp_path / "folded.onnx"
    verified = set()

    def side(prefix, *arguments):
        command = [sys.executable, "-S", "-c", LAUNCHER, sys.executable, *arguments, source, target]
        return lambda: lambda: (prefix, subprocess.check_output(command))

    def digest(result):
        prefix, printed = result
        benchmark.extra_info[f"{prefix}peak_bytes"] = int(printed.split()[-1])
        if prefix not in verified:
            verified.add(prefix)
            benchmark.extra_info[f"{prefix}nodes"] = len(onnx.load(target).graph.node)
            np.testing.assert_allclose(outputs(target, feeds), expected, atol=1e-4)
        target.unlink()

    theirs, ours = side("peer_", "-c", PEERS[peer]), side("", "-m", "fastfx", "fold")
    race(f"fold ONNX {name}", peer, theirs, ours, digest, rounds=3 if peer == "onnxruntime" else 1)

"""`fastfx fold` against other ONNX tools. The peers do more than fold, and leave fewer nodes."""

import numpy as np
import pytest

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

from perf import onnx_models, onnx_tools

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
    "onnxslim": onnx_tools.ONNXSLIM,
    "onnxsim": onnx_tools.ONNXSIM,
}

MODELS = {
    "BERT-base": (onnx_models.save_bert, onnx_models.BERT_FEEDS),
    "50,000 nodes": (onnx_models.save_many_nodes, {"x": np.float32([0.1, 0.2, 0.3, 0.4])}),
}


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    yield from onnx_tools.saved(request.param, *MODELS[request.param], tmp_path_factory)


@pytest.mark.parametrize("peer", PEERS)
def test_fold_file(race, benchmark, model, peer, tmp_path):
    if (model.name, peer) == ("50,000 nodes", "onnxslim"):
        pytest.skip("onnxslim takes many minutes")
    rounds = 3 if peer == "onnxruntime" else 1
    onnx_tools.race_tools(race, benchmark, "fold", model, peer, PEERS[peer], tmp_path, rounds)

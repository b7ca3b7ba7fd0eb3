"""Whole exports and compiles, each in a process of its own, with the switch off and on."""

import importlib.util
import json
import subprocess
import sys

import pytest

TITLES = {
    "export": "export",
    "decompose": "export, decomposition and first call",
    "dynamic": "the same with dynamic shapes",
    "train": "training step through AOTAutograd",
    "inductor": "Inductor, less its C++ compiler",
    "onnx": "ONNX export",
    "executorch": "ExecuTorch lowering to XNNPACK",
}
MODELS = {"llama": "{}-layer Llama", "bert": "{}-layer BERT", "resnet": "ResNet-{}"}
RACES = [
    *(("export", "llama-32"), ("decompose", "llama-16"), ("dynamic", "llama-8")),
    *(("train", "llama-8"), ("inductor", "llama-8"), ("onnx", "llama-12")),
    *(("executorch", "llama-6"), ("decompose", "bert-12"), ("decompose", "resnet-50")),
    *(("train", "resnet-50"), ("export", "llama-8"), ("export", "llama-80")),
]


@pytest.mark.parametrize(("job", "model"), RACES)
def test_job(benchmark, record, job, model):
    if job == "executorch" and not importlib.util.find_spec(job):
        pytest.skip("ExecuTorch is not installed")
    command = [sys.executable, "-m", "perf.jobs", job, model]
    printed = benchmark.pedantic(subprocess.check_output, (command,), rounds=1)
    figures = json.loads(printed.splitlines()[-1])
    assert figures.pop("identical")
    architecture, _, depth = model.partition("-")
    record(label=f"{TITLES[job]}: {MODELS[architecture].format(depth)}", peer="PyTorch", **figures)

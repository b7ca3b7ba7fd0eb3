"""The ONNX files that the benchmarks fold."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

BERT_FEEDS = {"ids": np.arange(24).reshape(2, 12), "mask": np.ones((2, 12), np.int64)}


def save_bert(path: Path) -> None:
    """BERT-base with seeded weights, dynamic batch and length, exported with no folding."""
    import torch
    from transformers import BertConfig, BertModel

    class Hidden(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bert = BertModel(BertConfig())

        def forward(self, ids, mask):
            return self.bert(input_ids=ids, attention_mask=mask).last_hidden_state

    torch.manual_seed(0)
    inputs = torch.randint(1000, (2, 16)), torch.ones(2, 16, dtype=torch.long)
    axes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=512)}
    options = {"optimize": False, "external_data": False, "verbose": False}
    torch.onnx.export(Hidden().eval(), inputs, path, dynamic_shapes=(axes, axes), **options)


def save_resnet(path: Path) -> None:
    """ResNet-50 with seeded weights and statistics, a dynamic batch, and its batch norms."""
    import torch
    from transformers import ResNetConfig, ResNetForImageClassification

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.resnet = ResNetForImageClassification(ResNetConfig(num_labels=1000))

        def forward(self, x):
            return self.resnet(x).logits

    torch.manual_seed(0)
    model = Logits().eval()
    for name, tensor in model.state_dict().items():
        if "normalization" in name and tensor.is_floating_point():
            tensor.uniform_(*(0.5, 1) if name.endswith(("weight", "var")) else (-0.1, 0.1))
    options = {"dynamo": False, "do_constant_folding": False, "opset_version": 18}
    names = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(model, (torch.randn(2, 3, 224, 224),), path, **names, **options)


def save_many_nodes(path: Path) -> None:
    """50,000 nodes on tiny tensors, half of them constant."""
    nodes, weights, x = [], [], "x"
    random = np.random.default_rng(0)

    def op(op_type, *inputs):
        nodes.append(helper.make_node(op_type, inputs, [f"v{len(nodes)}"]))
        return nodes[-1].output[0]

    def weight(name):
        weights.append(numpy_helper.from_array(random.uniform(0.5, 1, 4).astype("f4"), name))
        return name

    for layer in range(5000):
        a, b = weight(f"a{layer}"), weight(f"b{layer}")
        scale = op("Sqrt", op("Mul", op("Add", a, b), b))
        shift = op("Sub", op("Neg", scale), a)
        x = op("Neg", op("Add", op("Tanh", op("Mul", op("Sub", x, shift), scale)), x))
    ends = [[helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, [4])] for n in ("x", x)]
    graph = helper.make_graph(nodes, "many_nodes", *ends, weights)
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)

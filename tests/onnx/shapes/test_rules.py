"""Every shape rule, in every version of its operator, against onnxruntime on seeded nodes."""

import random

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from fastfx.onnx import fold
from fastfx.onnx.kernels.catalog import MODULES
from fastfx.onnx.shapes.registry import SHAPE_RULES
from tests.onnx.helpers import CHECKER_ERRORS, RUNTIME_ERRORS, needs_recent_runtime, seeds
from tests.onnx.kernels.oracle import session
from tests.onnx.shapes.oracle import check_outputs
from tests.onnx.shapes.samples import sample, versions

NODES_PER_OPERATOR = 40
# The rules of sequences are compared in whole models: see test_containers.py.
OPERATORS = sorted(label for label in SHAPE_RULES if MODULES.get(label) != "containers")
# The data decides one of their dimensions.
DATA_DEPENDENT = {"Compress", "NonMaxSuppression", "NonZero", "Unique"}


class OneNodeModel:
    """A sample whose inputs are stored, given with partly named shapes, or computed from sizes."""

    def __init__(self, node, choices, only_shapes):
        self.random, self.feeds = choices, {}
        self.nodes, self.inputs, self.stored = [], [], []
        self.dynamic_share = choices.choice([0, 0.5, 1])
        # onnxruntime's QLinearWhere crashes unless its scales and zero points are stored.
        self.stored_share = 1 if node.op_type.endswith("QLinearWhere") else 0.7
        names = ["" if x is None else self.operand(x) for x in node.inputs]
        outputs = [f"y{i}" for i in range(node.outputs)]
        domain, _, op_type = node.op_type.rpartition("::")
        attributes = {
            name: numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
            for name, value in node.attributes.items()
        }
        self.nodes.append(helper.make_node(op_type, names, outputs, domain=domain, **attributes))
        if only_shapes:
            outputs = [self.call("Shape", name) for name in outputs]
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "sample", self.inputs, results, self.stored)
        opsets = [helper.make_opsetid("", node.opset), helper.make_opsetid("com.microsoft", 1)]
        self.model = helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def operand(self, x):
        is_list = x.ndim <= 1 and x.size <= 8
        if is_list and x.size and x.dtype == np.int64 and self.random.random() < 0.5:
            joined = self.call("Concat", *map(self.size, x.ravel().tolist()), axis=0)
            return self.call("Reshape", joined, self.constant(np.array(x.shape, np.int64)))
        return (
            self.constant(x)
            if is_list and self.random.random() < self.stored_share
            else self.given(x)
        )

    def size(self, number):
        if 0 <= number < 99 and self.random.random() < 0.6:
            return self.call("Shape", self.given(np.zeros(number, np.float32)))
        return self.constant(np.array([number]))

    def call(self, op_type, *inputs, **attributes):
        self.nodes.append(helper.make_node(op_type, inputs, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, x):
        self.stored.append(numpy_helper.from_array(x, f"c{len(self.stored)}"))
        return self.stored[-1].name

    def given(self, x):
        name, pick = f"x{len(self.inputs)}", self.random
        dims = [
            pick.choice([f"a{n}", f"a{n}", f"b{n}", None])
            if pick.random() < self.dynamic_share
            else n
            for n in x.shape
        ]
        element_type = helper.np_dtype_to_tensor_dtype(x.dtype)
        self.inputs.append(helper.make_tensor_value_info(name, element_type, dims))
        self.feeds[name] = x
        return name


def assert_not_disputed(model, results, known):
    """No size may be used for which the onnx package has another number: see `Disputed`."""
    inferred = onnx.shape_inference.infer_shapes(model).graph.output
    for info, result, flags in zip(inferred, results, known, strict=True):
        if flags and info.type.tensor_type.HasField("shape"):
            dims = info.type.tensor_type.shape.dim
            for dim, size, is_known in zip(dims, result.shape, flags, strict=False):
                assert not (is_known and dim.HasField("dim_value") and dim.dim_value != size), dims


def assert_folds_to_a_valid_model(model):
    """The checker's inference must not come to refuse a node once its operands are constant."""
    try:
        onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except CHECKER_ERRORS:
        return
    session(folded := fold(model))
    onnx.shape_inference.infer_shapes(folded, check_type=True, strict_mode=True)


@needs_recent_runtime
@pytest.mark.parametrize("label", OPERATORS)
def test_rule_agrees_with_onnxruntime(label):
    compared = fully_known = 0
    for seed in seeds(NODES_PER_OPERATOR):
        choices = random.Random(f"{label} {seed}")
        node = sample(label, choices.choice(versions(label)), seed)
        only_shapes = seed % 5 == 4
        case = OneNodeModel(node, choices, only_shapes)
        try:
            results = session(case.model).run(None, case.feeds)
        except RUNTIME_ERRORS:
            continue
        try:
            known = check_outputs(case.model, case.feeds, results)
            if not only_shapes:
                assert_not_disputed(case.model, results, known)
            assert_folds_to_a_valid_model(case.model)
        except (AssertionError, ValueError, *CHECKER_ERRORS, *RUNTIME_ERRORS) as error:
            shapes = [np.shape(x) for x in (*case.feeds.values(), *results)]
            pytest.fail(f"{onnx.printer.to_text(case.model)}\n{shapes}\n{error}")
        compared += 1
        if not only_shapes and known[0] is not None:
            fully_known += label in DATA_DEPENDENT or all(known[0])
    assert compared >= NODES_PER_OPERATOR // 8, "onnxruntime runs hardly any sample"
    assert fully_known >= compared // 5, "the rule knows hardly any shape"

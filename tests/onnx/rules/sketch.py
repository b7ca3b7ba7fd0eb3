"""Build a small random model, in whatever opset, and compare it with its simplified form."""

import random

import numpy as np
import onnx
from onnx import defs, helper, numpy_helper

from tests.onnx.helpers import session

#: The sizes of the dynamic dimensions in each run. The first is the one that must work.
#: "k" is for the kernels of onnxruntime that misbehave on empty tensors.
SIZES = [{"n": n, "m": m, "k": n or 1} for n, m in ((2, 3), (1, 1), (3, 2), (0, 2), (2, 0), (0, 0))]


class Sketch(random.Random):
    """Capitalized methods add nodes. A keyword is an input or an attribute, as the opset has it.

    A list of integers becomes an int64 constant, and a number one of the first input's type.
    """

    def __init__(self, seed):
        super().__init__(seed)
        self.opset = self.choice([9, 11, 13, 14, 17, 18, 18, 20, 23])
        self.numbers = np.random.default_rng(self.getrandbits(32))
        self.inputs, self.nodes, self.weights, self.values = {}, [], [], []
        self.dtype, self.runs = "float32", []

    def at_least(self, opset):
        """Move to a newer opset, before any node is added."""
        self.opset = max(self.opset, opset)

    def maybe(self, chance=0.5):
        return self.random() < chance

    def mostly(self, usual, *others):
        return usual if self.maybe(0.75) else self.choice(others)

    def dims(self, rank, choices=(1, 2, 3, 4, "n", "m")):
        return [self.choice(choices) for _ in range(rank)]

    def permutation(self, rank):
        return self.sample(range(rank), rank)

    def axis(self, axis, rank):
        """Spell an axis from either end."""
        return axis - rank if self.opset >= 11 and self.maybe() else axis

    def input(self, *shape, dtype=None):
        self.inputs[name := f"x{len(self.inputs)}"] = shape, dtype or self.dtype
        return name

    def constant(self, value, dtype=None):
        array = np.asarray(value, dtype or self.dtype)
        self.weights.append(numpy_helper.from_array(array, name := f"w{len(self.weights)}"))
        return name

    def weight(self, *shape):
        return self.constant(
            self.numbers.uniform(0.5, 2, shape) * self.numbers.choice([-1, 1], shape)
        )

    def positive(self, *shape):
        return self.constant(self.numbers.uniform(0.5, 2, shape))

    def target(self, sizes):
        """Return a shape tensor in which each name is measured from an input, as exporters do."""
        parts = [self.size(s) if isinstance(s, str) else self.constant([s], "int64") for s in sizes]
        return self.Concat(*parts, axis=0) if parts else self.constant([], "int64")

    def size(self, name):
        holders = [(x, shape) for x, (shape, _) in self.inputs.items() if name in shape]
        x, shape = self.choice(holders) if holders else (self.input(name), (name,))
        scalar = self.Gather(self.Shape(x), self.constant(shape.index(name), "int64"))
        return self.Unsqueeze(scalar, axes=[0]) if self.maybe() else self.Reshape(scalar, [-1])

    def __getattr__(self, op_type):
        return lambda *inputs, **keywords: self._add(op_type, inputs, **keywords)

    def _add(self, op_type, inputs, outputs=1, **keywords):
        later = defs.get_schema(op_type, self.opset).inputs[len(inputs) :]
        inputs = [*inputs, *(keywords.pop(each.name, None) for each in later)]
        while inputs and inputs[-1] is None:
            inputs.pop()
        results = [f"v{len(self.nodes)}_{n}" for n in range(outputs)]
        self.nodes.append(helper.make_node(op_type, map(self._name, inputs), results, **keywords))
        if "Sequence" not in op_type:
            self.values += results
        return results[0] if outputs == 1 else results

    def _name(self, value):
        if value is None or isinstance(value, str):
            return value or ""
        return self.constant(value, "int64" if isinstance(value, list) else None)

    def model(self, result):
        """Return the model, at times with an inner value as an output too, or None if it fails.

        `runs` then holds the feeds that it takes, each with its outputs.
        """
        names = result if isinstance(result, list) else [result]
        if self.maybe(0.2):
            names = list(dict.fromkeys([*names, self.choice(self.values)]))
        inputs = [_declared(name, *form) for name, form in self.inputs.items()]
        outputs = [helper.make_empty_tensor_value_info(name) for name in names]
        graph = helper.make_graph(self.nodes, "g", inputs, outputs, self.weights)
        imports = [helper.make_opsetid("", self.opset)]
        model = helper.make_model(graph, opset_imports=imports, ir_version=10)
        is_dynamic = any(str in map(type, shape) for shape, _ in self.inputs.values())
        all_feeds = [self.feeds(sizes) for sizes in (SIZES if is_dynamic else SIZES[:1])]
        loaded = _unless_it_fails(session, model)
        results = [loaded and _unless_it_fails(loaded.run, None, feeds) for feeds in all_feeds]
        if (arrays := results[0]) is None:
            return None
        self.runs = [pair for pair in zip(all_feeds, results, strict=True) if pair[1] is not None]
        for output, array in zip(model.graph.output, arrays, strict=True):
            output.CopyFrom(_declared(output.name, [None] * array.ndim, array.dtype))
        try:
            onnx.checker.check_model(model, full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
            return None
        return model

    def feeds(self, sizes):
        feeds = {}
        for name, (shape, dtype) in self.inputs.items():
            array = np.array(self.numbers.normal(0, 3, [sizes.get(size, size) for size in shape]))
            array.reshape(-1)[1:2] = -0.0
            feeds[name] = np.asarray(array > 0) if dtype == "bool" else array.astype(dtype)
        return feeds


def _declared(name, shape, dtype):
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
    )


def _unless_it_fails(function, *args):
    try:
        return function(*args)
    except Exception:  # onnxruntime's errors have no base class of their own.
        return None

"""Seeded random models that compute with their own shapes, in branches and loops too.

Each node is tried on several sets of inputs as it is added, and kept if it runs on them all. One
set breaks the declared sizes and is never fed: it alone takes some branches, which therefore hold
nodes that cannot run.
"""

import random
from itertools import count

import numpy as np
from onnx import helper, numpy_helper

from fastfx.onnx import kernels

INT_MAX = 2**63 - 1
MOST_ELEMENTS = 2000
STEPS = []


class Rejected(Exception):
    """A proposed node does not fit."""


def execute(node, opset, values):
    """Add a node's outputs to the values of one run."""
    inputs = [values[name] if name else None for name in node.input]
    attributes = {item.name: helper.get_attribute_value(item) for item in node.attribute}
    if node.op_type == "Constant":
        results = [numpy_helper.to_array(attributes["value"])]
    elif node.op_type == "If":
        results = run_graph(
            attributes["then_branch" if inputs[0] else "else_branch"], opset, values
        )
    elif node.op_type == "Loop":
        results = inputs[2:]
        for index in range(inputs[0].item()):
            given = np.array(index), np.array(True), *results
            results = run_graph(attributes["body"], opset, values, *given)[1:]
    elif (kernel := kernels.find(node.op_type, opset)) is None or kernel.estimate(
        inputs, attributes
    )[0] > 8 * MOST_ELEMENTS:
        raise Rejected
    else:
        results = kernel.run(inputs, attributes, len(node.output))
    values.update(zip(node.output, results, strict=True))


def run_graph(graph, opset, outer, *inputs):
    values = outer | {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    values.update(zip([info.name for info in graph.input], inputs, strict=True))
    for node in graph.node:
        execute(node, opset, values)
    return [values[info.name] for info in graph.output]


def declared(name, array, dims=None):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), dims)


class Grower(random.Random):
    """Grows one graph. `runs` holds, for each set of inputs that gets here, every value by name."""

    def __init__(self, seed, opset, runs, names, depth=0):
        super().__init__(seed)
        self.opset, self.runs, self.names, self.depth = opset, runs, names, depth
        self.nodes, self.stored = [], []

    def __new__(cls, *_):  # Python 3.10's Random refuses extra arguments here
        return super().__new__(cls)

    def grow(self, steps):
        for _ in range(steps):
            try:
                self.choice(STEPS)(self)
            except (Rejected, kernels.Declined):
                continue
        return self

    def inner(self, runs):
        if not runs or self.depth > 1:
            raise Rejected
        return Grower(self.random(), self.opset, runs, self.names, self.depth + 1)

    def pick(self, kinds="f", rank=None):
        """Return a tensor of one rank in every run. Recent ones are likelier."""
        names = [
            name
            for name, x in self.runs[0].items()
            if name[0] != "c" or self.random() < 0.2
            if isinstance(x, np.ndarray) and x.dtype.kind in kinds and rank in (None, x.ndim)
            if all(run[name].ndim == x.ndim for run in self.runs)
        ]
        if not names:
            raise Rejected
        return names[-1 - min(int(self.expovariate(0.25)), len(names) - 1)]

    def value(self, name):
        return self.runs[0][name]

    def axis(self, name):
        if not (rank := self.value(name).ndim):
            raise Rejected
        return self.randrange(-rank if self.opset >= 11 else 0, rank)

    def constant(self, value):
        name, array = f"c{next(self.names)}", np.asarray(value)
        if self.random() < 0.5 or self.opset < 9:
            self.stored.append(numpy_helper.from_array(array, name))
        else:
            tensor = numpy_helper.from_array(array)
            self.nodes.append(helper.make_node("Constant", [], [name], value=tensor))
        for run in self.runs:
            run[name] = array
        return name

    def call(self, op_type, *operands, outputs=1, **attributes):
        inputs = [x if isinstance(x, str) else self.constant(x) for x in operands]
        names = [f"v{next(self.names)}" for _ in range(outputs)]
        node = helper.make_node(op_type, inputs, names, **attributes)
        trials = [dict(run) for run in self.runs]
        for trial in trials:
            execute(node, self.opset, trial)
        for run, trial in zip(self.runs, trials, strict=True):
            run.update(trial)
        self.nodes.append(node)
        return names[0]

    def along(self, op_type, x, axes, since=13, **attributes):
        if self.opset < since:
            return self.call(op_type, x, axes=axes, **attributes)
        return self.call(op_type, x, axes, **attributes)

    def size(self, *numbers):
        """Return a vector of one size: a number, a dimension, or one that was computed."""
        if numbers and self.random() < 0.4:
            return self.constant([self.choice(numbers)])
        if self.random() < 0.4:
            return self.call("Gather", self.pick("i", 1), [self.choice([0, -(self.opset >= 11)])])
        x = self.pick()
        return self.call("Gather", self.call("Shape", x), [self.axis(x)])

    def sizes(self, length, *numbers):
        return self.call("Concat", *[self.size(*numbers) for _ in range(length)], axis=0)

    def graph(self, inputs, outputs):
        return helper.make_graph(self.nodes, f"g{next(self.names)}", inputs, outputs, self.stored)


def step(function):
    STEPS.append(function)
    return function


@step
def measure(g):
    g.call(g.choice(["Shape", "Shape", "Size"]), g.pick())


@step
def compute_sizes(g):
    op_type = g.choice(["Add", "Sub", "Mul", "Div", "Mod", "Min", "Max"])
    g.call(op_type, g.choice([g.size(), g.pick("i", 1)]), g.size(-1, 1, 2, 3))


@step
def choose_sizes(g):
    shape = g.sizes(2, -1, 2)
    test = g.call(g.choice(["Equal", "Less", "GreaterOrEqual"]), shape, g.size(-1, 0, 1))
    g.call("Where", test, [1, 1], shape)


@step
def convert_sizes(g):
    g.call("Cast", g.call("Cast", g.pick("i"), to=g.choice([1, 6, 9])), to=g.choice([1, 7]))


@step
def count_elements(g):
    g.call(g.choice(["ReduceProd", "ReduceMax"]), g.pick("i", 1))


@step
def elementwise(g):
    op_type = g.choice(["Add", "Add", "Sub", "Max"])
    g.call(op_type, g.choice([g.pick(), g.call("Neg", g.pick())]), g.pick())


@step
def take_a_step(g):
    x = g.call("Add", g.call("Abs", g.pick()), np.float32(1))
    g.call("Floor", g.call("Div", g.call("Log", x), np.float32(np.log(2))))


@step
def weight(g):
    shape = g.choices([1, 2, 3, 4], k=g.randint(1, 3))
    g.call("Neg", np.arange(np.prod(shape), dtype=np.float32).reshape(shape))


@step
@step
def reshape(g):
    x = g.pick()
    own = [g.call("Gather", g.call("Shape", x), [axis]) for axis in range(g.value(x).ndim)]
    target = g.sample(own, g.randint(0, len(own))) + [[-1]] * (g.random() < 0.7)
    target.insert(g.randint(0, len(target)), g.choice([[0], [1], [1], [2], g.size()]))
    allowzero = g.choice([None, None, 1]) if g.opset >= 14 else None
    g.call("Reshape", x, g.call("Concat", *target, axis=0), allowzero=allowzero)


@step
@step
def slice_(g):
    x = g.pick(g.choice(["f", "f", "i"]))
    start, end = g.size(0, 0, 1, -1, -2), g.size(INT_MAX, 2, 4, -1, -INT_MAX)
    if g.random() < 0.2:
        start = g.call("Neg", start)
    g.call("Slice", x, start, end, [g.axis(x)], [g.choice([1, 1, 1, 2, -1])])


@step
def join(g):
    x = g.pick()
    g.call("Concat", x, g.choice([x, g.pick()]), axis=g.axis(x))


@step
def split(g):
    x, even = g.pick(g.choice("fi")), {"num_outputs": 2} if g.opset >= 18 else {}
    g.call("Split", x, outputs=2, axis=g.axis(x), **even)


@step
def rearrange(g):
    x = g.pick()
    if g.random() < 0.5:
        g.call("Flatten", x, axis=g.axis(x))
    else:
        g.call("Transpose", x)


@step
def squeeze(g):
    x = g.pick()
    g.along(g.choice(["Squeeze", "Unsqueeze"]), x, [g.axis(x)])


@step
def reduce_(g):
    x = g.pick()
    g.along("ReduceSum", x, [g.axis(x)], keepdims=g.randint(0, 1))


@step
def repeat(g):
    x = g.pick()
    g.call(g.choice(["Expand", "Tile"]), x, g.sizes(max(g.value(x).ndim, 1), 1, 1, 2))


@step
def create(g):
    if g.random() < 0.5:
        g.call("ConstantOfShape", g.sizes(g.randint(1, 2), 1, 2))
    else:
        limit = g.along("Squeeze", g.size(5), [0])
        g.call("Cast", g.call("Range", g.randint(0, 1), limit, g.choice([1, 2])), to=1)


@step
def pad(g):
    x = g.pick(rank=2)
    g.call("Pad", x, g.sizes(4, 0, 0, 1, -1))


@step
def multiply(g):
    g.call("MatMul", (x := g.pick(rank=2)), g.choice([g.call("Transpose", x), g.pick(rank=2)]))


@step
def pool(g):
    window = {"kernel_shape": [g.randint(1, 3)], "strides": [g.randint(1, 2)]}
    g.call("MaxPool", g.pick(rank=3), **window)


@step
def select(g):
    x = g.pick()
    if g.random() < 0.5:
        g.call("Cast", g.call("NonZero", x), to=1)
    else:
        g.call("TopK", x, g.size(1, 2), outputs=2)


@step
def go_through_a_sequence(g):
    x = g.pick()
    parts = g.call("SplitToSequence", x, axis=g.axis(x), keepdims=g.randint(0, 1))
    g.call("SequenceLength", parts)
    g.call("SequenceAt", parts, g.choice([0, -1]))


@step
@step
def branch(g):
    if g.random() < 0.4:
        test = g.choice(["flag", "never"])
    else:
        test = g.call(g.choice(["Equal", "Greater"]), g.size(), g.size(0, 1, 2))
    kinds, branches = g.choice(["f", "f", "i"]), {}
    for name, taken in (("then_branch", True), ("else_branch", False)):
        runs = [dict(run) for run in g.runs if run[test] == taken]
        inner = g.inner(runs or [dict(g.runs[0])]).grow(g.randint(0, 4))
        result = inner.call("Identity", inner.pick(kinds))
        if inner.value(result).dtype == np.int32:
            raise Rejected
        branches[name] = inner.graph([], [declared(result, inner.value(result))])
    g.call("If", test, **branches)


@step
def loop(g):
    start, ports = g.pick(), [f"v{next(g.names)}" for _ in range(3)]
    firsts = [(np.array(0), np.array(True), run[start]) for run in g.runs]
    runs = [run | dict(zip(ports, x, strict=True)) for run, x in zip(g.runs, firsts, strict=True)]
    inner = g.inner(runs).grow(g.randint(1, 4))
    results = [inner.call("Identity", name) for name in (ports[1], inner.pick())]
    shapes = [], [], None
    inputs = [declared(*port) for port in zip(ports, firsts[0], shapes, strict=True)]
    body = inner.graph(inputs, [declared(name, inner.value(name)) for name in results])
    g.call("Loop", g.randint(0, 3), np.array(True), start, body=body)


def random_model(seed):
    """Return a model, and several sets of inputs for it. Most values that it makes are outputs."""
    draw = random.Random(seed)
    opset = draw.choice([7, 8, 9, 11, 12, 13, 13, 15, 17, 17, 18, 18, 21, 23])
    dims = {
        name: draw.choices(["N", "N", "M", None, 1, 2, 3, 4, 6], k=draw.randint(1, 3))
        for name in ("x", "y", "z")
    }
    runs = []
    for index in range(4):
        named = {name: draw.choice([0, 1, 1, 2, 2, 3, 4][index < 2 :]) for name in ("N", "M")}
        run = {"flag": np.array(index % 2 == 0), "never": np.array(index == 3)}
        for name, declared_dims in dims.items():
            shape = [named.get(dim, dim or draw.randint(1, 3)) for dim in declared_dims]
            shape[0] = draw.randint(1, 6) if index == 3 and name == "z" else shape[0]
            run[name] = (np.arange(np.prod(shape), dtype=np.float32) % 9).reshape(shape)
        runs.append(run)
    feeds = [dict(run) for run in runs[:3]]
    grower = Grower(seed, opset, runs, count()).grow(draw.randint(8, 24))
    share = draw.choice([0.2, 0.5, 1])
    outputs = [
        declared(name, x, [None] * x.ndim)
        for name, x in runs[0].items()
        if name[0] == "v" and isinstance(x, np.ndarray) and draw.random() < share
        if all(run[name].ndim == x.ndim for run in runs)
    ]
    inputs = [declared(name, x, dims.get(name, [])) for name, x in feeds[0].items()]
    graph = grower.graph(inputs, outputs)
    opsets = [helper.make_opsetid("", opset)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds

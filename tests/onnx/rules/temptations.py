"""Random graphs that come close to the built-in rules' patterns, and often miss by a little."""

import math
from itertools import pairwise

import numpy as np
from onnx import TensorProto, numpy_helper

TEMPTATIONS = []
END = 2**63 - 1


def tempts(function):
    TEMPTATIONS.append(function)
    return function


def view(g, x, shape):
    """Add a random view, and return it with its shape."""
    rank, kind = len(shape), g.choice(["squeeze", "unsqueeze", "merge", "split", "same", "flatten"])
    if kind == "squeeze" and 1 in shape:
        axis = shape.index(1)
        return g.Squeeze(x, axes=[g.axis(axis, rank)]), shape[:axis] + shape[axis + 1 :]
    if kind == "unsqueeze":
        axis = g.randint(0, rank)
        return g.Unsqueeze(x, axes=[g.axis(axis, rank + 1)]), [*shape[:axis], 1, *shape[axis:]]
    new, axis = list(shape), g.randrange(max(rank, 1))
    if kind == "flatten" and rank > 1 and all(isinstance(size, int) for size in shape[1:]):
        return g.Flatten(x, axis=1), [shape[0], math.prod(shape[1:])]
    if kind == "merge" and rank > axis + 1 and {*map(type, shape[axis : axis + 2])} == {int}:
        new[axis : axis + 2] = [shape[axis] * shape[axis + 1]]
    elif kind == "split" and shape[axis : axis + 1] in ([4], [6], [8], [12]):
        new[axis : axis + 1] = g.sample([2, shape[axis] // 2], 2)
    elif g.maybe(0.3):
        g.shuffle(new)
    target = [0 if shape[n : n + 1] == [s] and g.maybe(0.2) else s for n, s in enumerate(new)]
    if new and g.maybe(0.3):
        target[g.randrange(len(new))] = -1
    zeros = {"allowzero": 1} if g.opset >= 14 and 0 not in target and g.maybe(0.4) else {}
    if -1 in target and str in map(type, target):
        zeros = {}  # The spec forbids it beside a size of 0, and onnxruntime makes one up.
    return g.Reshape(x, g.target(target), **zeros), new


@tempts
def layouts(g):
    shape = g.dims(g.randint(1, 4), (1, 2, 3, 4, 6, 8, "n", "m"))
    x = g.input(*shape)
    for _ in range(g.randint(1, 6)):
        if g.maybe(0.4) and shape:
            perm = g.permutation(len(shape))
            x, shape = g.Transpose(x, perm=perm), [shape[axis] for axis in perm]
        elif g.maybe(0.15):
            x = g.choice([g.Neg, g.Sigmoid, lambda x: g.Sub(2, x), lambda x: g.Mul(x, x)])(x)
        else:
            x, shape = view(g, x, shape)
    return x


@tempts
def transposed_keys(g):
    """What the exporter writes to swap the last two axes of a tensor of any rank."""
    batch, length = g.mostly("n", 2), g.mostly("m", 3)
    flat = g.Reshape(g.input(batch, 4, length, 8), g.target([-1, length, 8]))
    return g.Reshape(g.Transpose(flat, perm=[0, 2, 1]), g.target([batch, 4, 8, length]))


@tempts
def transposed_operands(g):
    shape, perm = g.dims(3, (2, 2, "k")), g.permutation(3)
    a = g.Transpose(g.input(*shape), perm=perm)
    b = g.Transpose(g.input(*shape), perm=g.mostly(perm, g.permutation(3)))
    return g.Concat(a, b, axis=g.axis(g.randrange(3), 3)) if g.maybe() else g.Sub(a, b)


@tempts
def no_ops(g):
    shape = g.dims(3)
    x = g.input(*shape)
    steps = (
        g.Identity,
        g.Dropout,
        lambda x: g.Dropout(x, outputs=2)[0],
        lambda x: g.Expand(x, g.target(g.mostly(shape, [2, 1, 1, 1], [1]))),
        lambda x: g.Tile(x, g.mostly([1, 1, 1], [1, 2, 1])),
        lambda x: g.Pad(x, pads=g.mostly([0] * 6, [0, 0, 1, 0, 0, -1])),
        lambda x: g.Pad(x, pads=[0] * 6, mode="reflect"),
        lambda x: g.Concat(x, axis=0),
        lambda x: g.Split(x, split=[shape[0]] if isinstance(shape[0], int) else None),
        g.choice([g.Sum, g.Max, g.Min, g.Mean]),
        lambda x: g.Neg(g.Neg(x)),
        lambda x: g.Relu(g.choice([g.Relu, g.Abs])(x)),
        lambda x: g.MaxPool(x, kernel_shape=[1], strides=[g.mostly(1, 2)]),
        lambda x: g.AveragePool(x, kernel_shape=[g.mostly(1, 2)]),
        lambda x: g.ReduceSum(x, axes=[g.randrange(3)]),
    )
    for step in g.sample(steps, 3):
        x = step(x)
    return x


@tempts
def resizes(g):
    g.at_least(13)
    x = g.input("n", 2, 3, 3)
    mode = g.choice(["nearest", "linear"])
    if g.maybe():
        return g.Resize(x, scales=g.constant([1, 1, 1, g.mostly(1, 1.3, 2)]), mode=mode)
    return g.Resize(x, sizes=g.target(["n", 2, 3, g.mostly(3, 4)]), mode=mode)


@tempts
def casts(g):
    types = {
        "bool": 9,
        "int8": 3,
        "int32": 6,
        "int64": 7,
        "float16": 10,
        "float32": 1,
        "float64": 11,
    }
    x = g.input("n", 4, dtype=g.choice(list(types)))
    for _ in range(g.randint(1, 3)):
        x = g.Cast(x, to=g.choice(list(types.values())))
    return x


@tempts
def neutral_operands(g):
    g.dtype = g.mostly("float32", "int64")
    x = g.input(*g.dims(2, (1, 3, "n")))
    c = g.constant(np.full(g.mostly((), (1,), (3,), (1, 1, 1)), g.choice([0.0, -0.0, 1, 1, 2])))
    name = g.choice(["Add", "Sub", "Mul", "Div", "Pow"] if g.dtype == "float32" else ["Add", "Mul"])
    return getattr(g, name)(*g.mostly((x, c), (c, x)))


@tempts
def logic(g):
    mask, shape = g.input(3, dtype="bool"), g.mostly((), (3,), (2, 1))
    fixed = g.constant(np.full(shape, g.maybe()), "bool")
    mask = g.choice([fixed, g.And(mask, fixed), g.Or(fixed, mask), g.Not(mask), g.Not(g.Not(mask))])
    # onnxruntime's Where loses the sign of a zero, so there are none.
    a, b = (g.Exp(g.input(*g.mostly((2, 3), (3,), ()))) for _ in range(2))
    return g.Where(mask, a, g.mostly(b, a))


@tempts
def recurrence(g):
    g.at_least(11)
    fill = numpy_helper.from_array(np.float32([g.mostly(0, 1)]))
    states = g.ConstantOfShape(g.target([2, "k", 2]), value=fill)
    state = g.Slice(states, [0], [1])
    weights = g.weight(1, 8, 3), g.weight(1, 8, 2)
    inputs = g.input(2, "k", 3), *weights, None, None, state, g.mostly(state, g.input(1, "k", 2))
    return g.LSTM(*inputs, hidden_size=2, outputs=3)


@tempts
def reductions(g):
    shape, axis, keep = g.dims(3, (1, 2, 3, "n")), g.randrange(3), g.randrange(2)
    x = g.choice([g.ReduceSum, g.ReduceMax])(g.input(*shape), axes=[g.axis(axis, 3)], keepdims=keep)
    return (g.Squeeze if keep else g.Unsqueeze)(x, axes=[g.mostly(axis, 0, 1)])


@tempts
def reduction_chains(g):
    kinds, rank, keep = [g.ReduceMax, g.ReduceMean, g.ReduceMin, g.ReduceSum], 4, g.randrange(2)
    x, reduce = g.input(*g.dims(rank, (2, 3, 4, "n"))), g.choice(kinds)
    for _ in range(2):
        axes, kept = g.sample(range(rank), g.randint(1, 2)), g.mostly(keep, 1 - keep)
        x = g.mostly(reduce, *kinds)(x, axes=[g.axis(a, rank) for a in axes], keepdims=kept)
        rank -= 0 if kept else len(axes)
    return x


@tempts
def assignments(g):
    """`x[a:b, c:d] = y`, with indices that are too many to store."""
    g.at_least(11)
    shape = [g.mostly(600, 3), 4, g.choice([2, "n"])]
    rows = g.mostly(range(shape[0]), range(1, shape[0]))
    columns = list(g.choice([range(4), range(2), range(1, 3), range(3, 4)]))
    columns = g.mostly(columns, columns[::-1], [0, 2], [-2, -1], [0, 2, 1, 3])
    grid = [len(rows), len(columns), 1]
    parts = np.reshape(rows, (-1, 1, 1)), np.reshape(columns, (-1, 1))
    indices = g.Concat(*(g.Expand(g.constant(part, "int64"), grid) for part in parts), axis=-1)
    mode = {"reduction": "add"} if g.opset >= 16 and g.maybe(0.2) else {}
    return g.ScatterND(g.input(*shape), indices, g.input(*grid[:2], shape[2]), **mode)


def cut(g, x, axes, rank):
    steps = {} if g.opset < 10 else {"steps": [g.mostly(1, 2, 3, -1) for _ in axes]}
    starts = [g.choice([0, 0, 1, 2, -2, -9]) for _ in axes]
    ends = [g.choice([END, END, 3, 4, -1, 1, -END]) for _ in axes]
    return g.Slice(x, starts=starts, ends=ends, axes=[g.axis(a, rank) for a in axes], **steps)


@tempts
def slices(g):
    x = g.input(*g.dims(3, (4, 6, "n", "m")))
    for _ in range(g.randint(1, 3)):
        x = cut(g, x, g.sample(range(3), g.randint(1, 2)), 3)
    return x


@tempts
def pieces(g):
    x, edges = (
        g.input(g.mostly(6, 7), g.choice([8, 2, "n"])),
        [0, *sorted(g.sample(range(1, 6), 2)), 6],
    )
    if g.maybe(0.3):
        parts = g.Split(x, split=np.diff(edges).tolist(), outputs=3)
    else:
        parts = [
            g.Slice(x, starts=[g.mostly(a, a, a, 0)], ends=[b], axes=[0])
            for a, b in pairwise(edges)
        ]
    if g.maybe(0.3):
        return [g.Neg(part) for part in parts]
    return g.Concat(*g.choice([parts, parts[::-1], parts[1:]]), axis=g.axis(0, 2))


@tempts
def concats(g):
    def part():
        return g.input(g.mostly(2, 0, 1, "n"), 2)

    inner = g.Concat(part(), part(), axis=g.mostly(0, g.axis(0, 2), 1))
    x = g.Concat(*g.sample([inner, part(), part()], 3), axis=g.axis(0, 2))
    if g.maybe(0.2):
        return cut(g, x, [g.mostly(0, 1)], 2)
    if g.maybe(0.4):
        return g.Slice(x, starts=[g.randrange(2)], ends=[g.mostly(2, 3)], axes=[0])
    indices = g.constant(g.choice([0, 1, 3, [2], [0, 1], [[1], [2]], -1]), "int64")
    return g.Gather(x, indices, axis=g.mostly(0, 1)) if g.maybe(0.7) else x


@tempts
def sequences(g):
    g.at_least(13)
    x = g.input(g.choice([4, 5]), "n")
    if g.maybe(0.3):
        items = g.SequenceEmpty(dtype=TensorProto.FLOAT)
        for value in (x, g.Neg(x), g.Abs(x)):
            items = g.SequenceInsert(items, value, g.mostly(None, g.constant(0, "int64")))
        return g.ConcatFromSequence(items, axis=g.randrange(2), new_axis=g.mostly(0, 1))
    split = g.choice([None, g.constant(2, "int64"), [1, 3]])
    items = g.SplitToSequence(x, split, keepdims=g.randrange(2) if split is None else 1)
    return [g.Neg(g.SequenceAt(items, g.constant(n, "int64"))) for n in g.sample([0, 1, -1], 2)]


@tempts
def gathers(g):
    shape, axis = g.dims(3, (1, 2, 3, 3)), g.randrange(3)
    shape[g.randrange(3)] = g.choice(["n", 2])
    x = g.input(*shape)
    if g.maybe(0.4):
        perm = [1, 2]
        perm.insert(g.mostly(axis, 1), 0)
        x, shape = g.Transpose(x, perm=perm), [shape[n] for n in perm]
    for _ in range(g.randint(1, 2)):
        indices = g.choice([0, 0, [0], [0, 1], [1, 0], [0, 1, -1], [[0, 1], [1, 1]]])
        x = g.Gather(x, g.constant(indices, "int64"), axis=axis)
        shape[axis : axis + 1] = np.shape(indices)
    return view(g, x, shape)[0] if g.maybe() else x


@tempts
def repeats(g):
    length, axis = g.choice([3, "m"]), g.mostly(2, 1)
    spaced = g.Unsqueeze(g.input("n", 2, length, 8), axes=[axis])
    wide = g.Expand(spaced, g.target(["n", 2, 2, length, 8]))
    return g.Reshape(wide, g.target(["n", 4, length, 8]))


@tempts
def expansions(g):
    shape = g.dims(3, (2, 3, "n", "m"))

    def narrow():
        return g.input(*[g.choice([size, size, 1]) for size in shape][g.mostly(0, 1, 3) :])

    if g.maybe(0.25):
        fill = numpy_helper.from_array(np.float32([g.choice([1, 3])]))
        wide = g.ConstantOfShape(g.target(shape), value=fill)
    else:
        wide = narrow()
        for _ in range(g.randint(1, 2)):
            wide = g.Expand(wide, g.target([g.mostly(size, 1) for size in shape]))
    if g.maybe(0.2):
        return g.Abs(wide)
    return g.choice([g.Add, g.Div, g.Less, g.Mul])(*g.sample([wide, narrow()], 2))


@tempts
def sizes(g):
    x = g.input("n", "m", 4)
    grown = g.Concat(x, g.input("n", g.mostly("m", 2), 4), axis=1)
    wanted = g.target(g.choice([["n", "m"], ["m", "n"], ["n", -1, "m"], ["m", 4]]))
    chosen = g.Where(g.Equal(wanted, g.constant(-1, "int64")), g.constant(1, "int64"), wanted)
    length = g.Gather(g.Shape(grown), g.constant([1], "int64"))
    return [chosen, length, g.Add(g.size("m"), g.size("m")), g.Shape(g.Neg(x))]


@tempts
def constants(g):
    g.dtype = g.mostly("float32", "float64", "int64")
    x = g.input("n", 3)
    for _ in range(g.randint(2, 3)):
        c = g.weight(*g.choice([(), (3,), (1, 1, 1), (2, 1, 1)]))
        x = g.choice([g.Add, g.Sub, g.Mul, g.Div])(*g.mostly((x, c), (c, x)))
    return x


@tempts
def reciprocals(g):
    y = g.Exp(g.input("n", 1))
    y = g.Reciprocal(y) if g.maybe() else g.Div(g.mostly(1, 2), y)
    return g.Mul(*g.sample([g.input("n", 3), y], 2))


@tempts
def clamps(g):
    def bound():
        return g.choice([-2.0, 0.0, 1.0, 3.0])

    steps = (
        g.Relu,
        lambda x: g.Max(*g.sample([x, bound()], 2)),
        lambda x: g.Min(*g.sample([x, bound()], 2)),
        lambda x: g.Clip(x, min=g.mostly(bound(), None), max=g.mostly(bound(), None)),
    )
    return g.choice(steps)(g.choice(steps)(g.input("n", 6)))


def layer(g):
    """Add a layer of 4 channels, and return it with its rank and the axis of its channels."""
    kind, bias = g.randrange(7), g.weight(4) if g.maybe(0.7) else None
    groups, spatial = g.choice([1, 2, 4]), [4] * g.randint(1, 2)
    if kind < 2:
        shape = (4, 4 // groups, *[2] * len(spatial))
        convolve = g.Conv if kind else g.ConvTranspose
        bias = g.mostly(bias, g.constant(np.zeros(4)))
        return (
            convolve(g.input("n", 4, *spatial), g.weight(*shape), bias, group=groups),
            len(shape),
            1,
        )
    if kind == 2:
        bias = g.weight(*g.choice([(4,), (), (1, 4), (4, 1), (4, 4)]))
        factors = {name: g.mostly(1.0, 0.5) for name in ("alpha", "beta")}
        flags = {name: g.randrange(2) for name in ("transA", "transB")}
        return g.Gemm(g.input(4, 4), g.weight(4, 4), bias, **factors, **flags), 2, 1
    x = g.input("n", *spatial, 4) if g.maybe() else g.input(4, 4)
    rank = len(g.inputs[x][0])
    if kind == 3:
        return batch_norm(g, x), rank, 1
    if kind == 4 and g.opset >= 17:
        return g.LayerNormalization(x, g.weight(4), bias, axis=g.mostly(-1, 1)), rank, rank - 1
    if kind == 5 and rank > 2:
        return g.InstanceNormalization(x, g.weight(4), g.weight(4)), rank, 1
    product = g.MatMul(x, g.mostly(g.weight(4, 4), g.input(4, 4)))
    return product if bias is None else g.Add(*g.sample([product, bias], 2)), rank, rank - 1


def batch_norm(g, x):
    return g.BatchNormalization(
        x, g.weight(4), g.weight(4), g.weight(4), g.positive(4), epsilon=0.1
    )


@tempts
def layers(g):
    x, rank, axis = layer(g)
    for _ in range(g.randint(1, 3)):
        if g.maybe(0.3):
            x = batch_norm(g, x)
        else:
            c = g.weight(*g.mostly((4, *[1] * (rank - axis - 1)), (), (4,), (4, 1), (1,) * 5))
            step = g.choice([g.Add, g.Sub, g.Mul, g.Div])
            x = step(*((x, c) if g.maybe(0.8) else (c, g.Exp(g.Tanh(x)))))
    return x


@tempts
def moved_channels(g):
    x, rank, _ = layer(g)
    if g.maybe(0.4):
        return batch_norm(
            g, g.Transpose(x, perm=g.mostly([0, rank - 1, *range(1, rank - 1)], None))
        )
    return batch_norm(g, g.Reshape(x, g.choice([[-1, 4], [-1, 4, 1], [-1, 4, 4], [0, 4, -1]])))


@tempts
def standardized_weights(g):
    g.at_least(14)
    parameters = g.weight(g.mostly(1, 2), 4, 6), *(g.positive(4) for _ in range(4))
    weight, mean, _ = g.BatchNormalization(*parameters, training_mode=1, outputs=3)
    return [g.Mul(g.input(6), weight), *[mean] * g.maybe(0.2)]


@tempts
def scaled_inputs(g):
    groups, filters = g.choice([1, 1, 2, 4]), g.mostly(4, 8)
    x = g.input(*g.mostly(("n", 4, 4, 4), ("n", 1, 4, 4), (4, 4, 4)))
    c = g.weight(*g.choice([(), (4, 1, 1), (1, 4, 1, 1), g.choice([(4,), (4, 1, 1, 1)])]))
    scaled = g.choice([g.Mul, g.Div])(*g.mostly((x, c), (c, g.Exp(g.Tanh(x)))))
    weights = g.weight(filters, 4 // groups, 2, 2), g.mostly(g.weight(filters), None)
    return g.Conv(scaled, *weights, group=groups, pads=[g.randrange(2)] * 4)


@tempts
def attention(g):
    x = g.input(g.choice([2, "n"]), 3, 4)

    def heads(perm):
        y = g.MatMul(x, g.weight(4, 4))
        y = g.Add(y, g.weight(4)) if g.maybe() else g.mostly(y, g.Tanh(y))
        y = g.Transpose(g.Reshape(y, [-1, 3, 2, 2]), perm=perm)
        return g.Mul(y if g.maybe() else g.Tanh(y), g.weight(*g.mostly((), (1,), (1, 1))))

    return g.Div(g.MatMul(heads([0, 2, 1, 3]), heads([0, 2, 3, 1])), g.weight())


@tempts
def rows(g):
    lead = g.choice([(2, 3), ("n", 3), ("n", "m"), (1, 2, 2)])
    values = [g.input(*lead, 4)]
    for _ in range(g.randint(3, 7)):
        x = g.Add(g.MatMul(values[-1], g.weight(4, 4)), g.weight(*g.mostly((4,), (1, 4), (3, 1))))
        steps = (
            g.Tanh,
            lambda x: g.Softmax(x, axis=g.mostly(-1, 1)),
            lambda x: g.Mul(g.Tanh(x), g.choice(values)),
            lambda x: g.Sub(x, g.ReduceMean(x, axes=[g.mostly(-1, 1)])),
            lambda x: g.Mul(g.Tanh(x), g.weight(*g.choice([(1, 1, 4), (1, 3, 1), (1,) * 5]))),
            lambda x: g.Clip(x, min=-1.0, max=2.0),
        )
        values.append(g.choice(steps)(x))
    return g.Reshape(values[-1], [-1, 2]) if g.maybe() else values[-1]


@tempts
def products(g):
    g.at_least(11)
    x = g.input(*g.choice([("n", 4), (4, 4), ("n", 2, 4)]))
    is_matrix = len(g.inputs[x][0]) == 2

    def linear(x, rows, columns, has_bias):
        bias = g.weight(columns) if has_bias else None
        if is_matrix and g.maybe():
            return g.Gemm(x, g.weight(columns, rows), bias, transB=1, alpha=g.mostly(1.0, 1.0, 2.0))
        y = g.MatMul(x, g.weight(rows, columns))
        return g.Add(y, bias) if has_bias else y

    if g.maybe(0.3):
        moved = g.Transpose(g.input(4, 4), perm=g.mostly([1, 0], None))
        product = g.choice([g.MatMul, g.Gemm])(*g.sample([x, moved], 2))
        return g.Add(product, g.input(*g.choice([(4,), (1, 1, 4), (4, 1)])))
    update = linear(linear(g.mostly(x, g.Neg(x)), 4, 2, g.maybe(0.1)), 2, 4, g.maybe(0.1))
    return g.Add(*g.sample([linear(x, 4, 4, g.maybe()), g.Mul(update, 0.5)], 2))


@tempts
def pads(g):
    x, kind = g.input("n", 2, g.mostly(4, 1, "m"), g.mostly(5, "m")), g.randrange(4)
    for _ in range(g.randint(1, 2)):
        amounts = [0, g.mostly(0, 0, 0, 1) if kind else 0, 1, g.mostly(0, 2, -1), 0, 0, 0, 1]
        number = g.mostly(-math.inf if kind == 1 else 0.0, 0.0, 1.0)
        value = {"constant_value" if g.opset >= 11 else "value": number}
        x = g.Pad(x, pads=amounts, mode=g.mostly("constant", "constant", "edge"), **value)
    own = g.choice([{}, {"pads": [1, 0, 0, 1]}, {"auto_pad": "VALID"}, {"auto_pad": "SAME_UPPER"}])
    own["strides"] = [g.choice([1, 2])] * 2
    if kind == 0:
        return g.Conv(x, g.weight(3, 2, 2, 3), **own)
    if g.opset >= 10:
        own["ceil_mode"] = g.mostly(0, 1)
    if kind == 1:
        return g.MaxPool(x, kernel_shape=[3, 3], **own)
    return (
        g.AveragePool(x, kernel_shape=[3, 3], count_include_pad=g.randrange(2), **own)
        if kind == 2
        else x
    )


@tempts
def activations(g):
    g.at_least(g.choice([13, 20]))
    x = g.input("n", 4)
    if g.maybe(0.3):
        return g.Mul(x, g.HardSigmoid(x, alpha=g.mostly(1 / 6, 0.2), beta=g.mostly(0.5, 0.4)))
    gate = g.Add(g.Erf(g.Div(x, g.mostly(math.sqrt(2), 1.4))), 1)
    return g.Mul(g.Mul(x, gate), 0.5) if g.maybe() else g.Mul(g.Mul(x, g.mostly(0.5, 0.6)), gate)


@tempts
def norms(g):
    g.at_least(g.choice([13, 17, 23]))
    x = g.input("n", 4, 4)
    if g.maybe():
        x = g.Sub(x, g.ReduceMean(x, axes=[g.mostly(-1, 1)]))
    mean = g.ReduceMean(g.mostly(g.Pow(x, 2), g.Mul(x, x)), axes=[g.mostly(2, 1)])
    y = g.Mul(g.Div(x, g.Sqrt(g.Add(mean, 0.01))), g.weight(*g.mostly((4,), (4, 1))))
    return g.Add(y, g.weight(4))

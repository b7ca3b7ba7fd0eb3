"""Subgraphs, local functions, and an If on a constant."""

import numpy as np
import onnx
import pytest

from fastfx.errors import FastfxError
from fastfx.onnx import fold, fold_file
from fastfx.onnx.io.reader import MAX_NESTING
from fastfx.onnx.proto.wire import field
from tests.onnx.helpers import assert_same, bodies, checked_fold, operators, parse, ramp, run

X = {"x": ramp(2)}
BOTH_WAYS = [{**X, "flag": np.array(flag)} for flag in (True, False)]


@pytest.mark.parametrize(("limit", "left"), [(1, {"Add": 1}), (9, {"Sub": 1})])
def test_an_if_on_a_computed_constant_becomes_its_branch(limit, left):
    model = parse(f"""g (float[2] x) => (float[2] y) <float[2] w = {{4, 9}}> {{
        five = Constant<value_int = 5>()
        limit = Constant<value_int = {limit}>()
        flag = Greater(five, limit)
        y = If(flag) <
            then_branch = a () => (float[2] out) {{ root = Sqrt(w) out = Add(x, root) }},
            else_branch = b () => (float[2] out) {{ root = Neg(w) out = Sub(x, root) }}>
    }}""")
    assert operators(checked_fold(model, X)) == left


def test_inlined_branches_that_share_names_are_told_apart():
    model = parse("""g (float[2] x, bool flag) => (float[2] y) <bool yes = {1}> {
        a = If(yes) <
            then_branch = t () => (float[2] out) { v = Neg(x) out = Exp(v) },
            else_branch = e () => (float[2] out) { out = RandomUniformLike(x) }>
        b = If(yes) <
            then_branch = t () => (float[2] out) { v = Abs(a) out = Sqrt(v) },
            else_branch = e () => (float[2] out) { out = Identity(x) }>
        y = If(flag) <
            then_branch = t () => (float[2] out) { v = Add(a, b) out = Neg(v) },
            else_branch = e () => (float[2] out) { v = Sub(a, b) out = Neg(v) }>
    }""")
    for body in bodies(model.graph):
        for index, node in enumerate(body.node):
            node.name = f"n{index}"
    left = operators(checked_fold(model, *BOTH_WAYS))
    assert (left["If"], left["RandomUniformLike"]) == (1, 0)


def test_nested_ifs_with_several_outputs_unravel():
    model = parse("""g (float[2] x) => (float[2] y, float[2] z, float[2] k)
        <bool yes = {1}, float[2] w = {1, 2}> {
        no, y, z = If(yes) <
            then_branch = t () => (bool c, float[2] p, float[2] q) {
                c = Not(yes)
                p, q = If(c) <
                    then_branch = tt () => (float[2] m, float[2] n) { m = Abs(x) n = Abs(w) },
                    else_branch = te () => (float[2] m, float[2] n) { m = Neg(x) n = Neg(x) }>
            },
            else_branch = e () => (bool c, float[2] p, float[2] q) {
                c = Identity(yes) p = Exp(x) q = Exp(x)
            }>
        k = If(no) <
            then_branch = t2 () => (float[2] r) { r = Exp(y) },
            else_branch = e2 () => (float[2] r) { r = Identity(w) }>
    }""")
    assert operators(checked_fold(model, X)) == {"Neg": 1, "Identity": 1}


def test_an_if_on_a_static_dimension_goes():
    model = parse("""g (float[N, 1] x) => (float[N] y) <int64[1] one = {1}> {
        shape = Shape(x)
        last = Gather(shape, one)
        flag = Equal(last, one)
        y = If(flag) <
            then_branch = t () => (float[N] out) { out = Squeeze(x, one) },
            else_branch = e () => (float[N] out) { out = ReduceSum<keepdims = 0>(x, one) }>
    }""")
    assert operators(checked_fold(model, {"x": ramp(3, 1)})) == {"Squeeze": 1}


def test_a_new_initializer_does_not_clash_with_an_earlier_subgraph():
    model = parse("""g (float[2] x, bool flag) => (float[2] y) <float[2] w = {1, 2}> {
        a = If(flag) <
            then_branch = t () => (float[2] out) { v = Abs(x) out = Neg(v) },
            else_branch = e () => (float[2] out) { out = Neg(x) }>
        v = Neg(w)
        y = Add(a, v)
    }""")
    folded = fold(model)
    onnx.checker.check_model(folded, full_check=True)
    assert_same(run(folded, **BOTH_WAYS[0]), [np.float32([-1, -3])])


def test_a_loop_body_folds_but_not_its_carried_values():
    model = parse("""g (float[2] x) => (float[M] y, int64[3, 1] sizes, float[3, 2] roots)
        <int64 trips = {3}, bool go = {1}, float[2] w = {4, 9}> {
        y, sizes, roots = Loop(trips, go, x) <body = b (int64 i, bool c, float[2] state)
            => (bool again, float[K] longer, int64[1] size, float[2] root) {
            again = Identity(go)
            root = Sqrt(w)
            longer = Concat<axis = 0>(state, root)
            size = Shape(state)
        }>
    }""")
    folded = fold(model)
    assert operators(folded) == {"Loop": 1, "Concat": 1, "Shape": 1}
    assert_same(run(folded, **X), run(model, **X))


def test_a_scan_body_folds():
    model = parse("""g (float[3, 2] x) => (float[2] y, float[3, 2] all)
        <float[2] zero = {0, 0}, float[2] w = {4, 9}> {
        y, all = Scan(zero, x) <num_scan_inputs = 1, body = b (float[2] sum, float[2] row)
            => (float[2] next, float[2] copy) {
            root = Sqrt(w)
            scaled = Mul(row, root)
            next = Add(sum, scaled)
            copy = Neg(root)
        }>
    }""")
    assert operators(checked_fold(model, {"x": ramp(3, 2)})) == {"Scan": 1, "Mul": 1, "Add": 1}


def test_equal_nodes_of_sibling_branches_are_not_merged():
    model = parse("""g (float[2] x, bool flag) => (float[2] y) {
        y = If(flag) <
            then_branch = t () => (float[2] p) { u = Neg(x) p = Abs(u) },
            else_branch = e () => (float[2] q) { v = Neg(x) q = Exp(v) }>
    }""")
    assert operators(checked_fold(model, *BOTH_WAYS))["Neg"] == 2


def test_a_weight_that_both_branches_transpose_is_stored_once():
    model = parse(
        """g (float[1, 64] x, bool flag) => (float[1, 128] y) {
        y = If(flag) <
            then_branch = t () => (float[1, 128] p) { u = Transpose(w) p = MatMul(x, u) },
            else_branch = e () => (float[1, 128] q) {
                v = Transpose(w) n = Neg(x) q = MatMul(n, v)
            }>
        }""",
        w=ramp(128, 64),
    )
    folded = checked_fold(model, *({**feeds, "x": ramp(1, 64)} for feeds in BOTH_WAYS))
    assert folded.ByteSize() <= model.ByteSize()


def test_a_function_folds_by_its_own_opset_and_keeps_its_parameters():
    model = parse(
        """g (float[2] x) => (float[2] y) {
            a = local.f<gain = 2.0>(x)
            y = local.f<gain = 3.0>(a)
        }
        <domain: "local", opset_import: ["" : 18]>
        f <gain> (v) => (out) {
            w = Constant<value_floats = [4.0, 9.0]>()
            root = Sqrt(w)
            g = Constant<value_float: float = @gain>()
            minus = Neg(g)
            leaky = LeakyRelu<alpha: float = @gain>(w)
            out = Sum(v, root, minus, leaky)
        }""",
        domains=["local"],
    )
    left = operators(checked_fold(model, X))
    assert (left["Sqrt"], left["Neg"], left["LeakyRelu"], left["f"]) == (0, 1, 1, 2)


def function(name, body):
    return f'<domain: "local", opset_import: ["" : 18, "local" : 1]> {name} {body} '


def test_a_call_on_constants_is_evaluated_and_its_function_goes():
    model = parse(
        """g (float[1, 128] x) => (float[1, 256] y, float[2] a, float[2] b) <float[2] v = {-1, 2}> {
            t = local.turn(w)
            y = MatMul(x, t)
            a, unused = local.outer<gain = 3.0>(v)
            also, b = local.outer(v)
        }"""
        + function("turn", "(m) => (out) { out = Transpose(m) }")
        + function(
            "outer <gain: float = 2.0>",
            "(p) => (q, r) { q = local.leak<slope: float = @gain>(p) r = Neg(q) }",
        )
        + function(
            "leak <slope>",
            """(p) => (q) {
                c = Constant<value_float: float = @slope>()
                leaky = LeakyRelu<alpha: float = @slope>(p)
                q = Add(leaky, c)
            }""",
        )
        + function("spare", "(m) => (out) { out = local.turn(m) }"),
        domains=["local"],
        w=ramp(256, 128) % 3,
    )
    folded = checked_fold(model, {"x": ramp(1, 128)})
    assert [node.op_type for node in folded.graph.node] == ["MatMul"]
    assert [kept.name for kept in folded.functions] == ["turn", "spare"]


@pytest.mark.parametrize(
    ("count", "body"),
    [
        (1, "out = local.f0(p)"),
        (30, "h = local.f{next}(p) out = local.f{next}(h)"),
        (2000, "out = local.f{next}(p)"),
        (1, "n = Constant<value_ints = [1000000000000]>() e = Tile(p, n) out = ReduceSum(e)"),
    ],
    ids=["recursive", "exponential", "deep", "enormous"],
)
def test_a_call_that_would_not_end_is_left(count, body):
    text = "g () => (float[1] y) <float[1] v = {1}> { y = local.f0(v) }"
    text += "".join(
        function(f"f{i}", f"(p) => (out) {{ {body.format(next=i + 1)} }}") for i in range(count)
    )
    text += function(f"f{count}", "(p) => (out) { out = Neg(p) }")
    assert fold(parse(text, domains=["local"])).graph.node[0].op_type == "f0"


def test_calls_of_a_random_function_are_not_merged():
    model = parse(
        """g () => (float[2] y) { a = local.draw() b = local.draw() y = Sub(a, b) }
        <domain: "local", opset_import: ["" : 18]>
        draw () => (out) { out = RandomUniform<shape = [2]>() }""",
        domains=["local"],
    )
    assert operators(fold(model))["draw"] == 2


def test_ir_version_3_lists_new_initializers_as_inputs_and_keeps_constants_in_subgraphs():
    model = parse(
        """g (float[2] x, bool flag, float[2] w) => (float[2] y) {
        root = Sqrt(w)
        y = If(flag) <
            then_branch = t () => (float[2] p) { n = Neg(w) p = Add(x, n) },
            else_branch = e () => (float[2] q) { q = Add(x, root) }>
        }""",
        opset=9,
        ir_version=3,
        w=np.float32([4, 9]),
    )
    folded = checked_fold(model, *BOTH_WAYS)
    assert folded.ir_version == 3
    assert [value.name for value in folded.graph.input] == ["x", "flag", "root"]
    assert operators(folded) == {"If": 1, "Add": 2, "Constant": 1}


def test_nodes_out_of_order_are_sorted_with_what_subgraphs_capture():
    model = parse("""g (float[2] x, bool flag) => (float[2] y) <float[2] w = {4, 9}> {
        y = If(flag) <
            then_branch = t () => (float[2] p) { p = Abs(u) u = Add(early, root) },
            else_branch = e () => (float[2] q) { q = Neg(x) unused = RandomUniformLike(late) }>
        late = Exp(early)
        early = Neg(x)
        root = Sqrt(w)
    }""")
    folded = fold(model)
    onnx.checker.check_model(folded, full_check=True)
    assert_same(run(folded, **BOTH_WAYS[0]), [np.float32([2, 2])])


def nested(depth):
    """Serialize Ifs inside each other. Protobuf's own parser would refuse the deepest."""
    value = onnx.helper.make_tensor_value_info("out", onnx.TensorProto.BOOL, [])
    graph = onnx.helper.make_graph([onnx.helper.make_node("Not", ["c"], ["out"])], "g", [], [value])
    encoded = graph.SerializeToString()
    del graph.node[:]
    for _ in range(depth):
        node = onnx.helper.make_node("If", ["c"], ["out"]).SerializeToString()
        branch = field(5, field(1, b"then_branch") + field(6, encoded))
        encoded = field(1, node + branch) + graph.SerializeToString()
    model = parse("g (bool c) => () {}")
    inputs = model.graph.SerializeToString()
    model.ClearField("graph")
    return model.SerializeToString() + field(7, encoded + inputs)


def test_nesting_has_a_limit(tmp_path):
    path = tmp_path / "deep.onnx"
    path.write_bytes(nested(MAX_NESTING))
    assert fold_file(path, path).operators["If"] == (MAX_NESTING, MAX_NESTING)
    path.write_bytes(nested(5000))
    with pytest.raises(FastfxError, match=f"nested more than {MAX_NESTING} deep"):
        fold_file(path, path)


def test_an_old_subgraph_gets_no_integer_constant():
    text = """g (float[2] x, bool flag) => (int64[1] y) {
        y = If(flag) <then_branch = t () => (int64[1] p) { p = Shape(x) },
            else_branch = e () => (int64[1] q) { n = Neg(x) q = Shape(n) }>
    }"""
    assert operators(checked_fold(parse(text, 8, ir_version=3), *BOTH_WAYS))["Shape"] == 2
    assert operators(checked_fold(parse(text, 8, ir_version=4), *BOTH_WAYS)) == {"If": 1}

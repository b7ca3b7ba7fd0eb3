"""The options that change a model's interface, or what is left unfolded."""

import numpy as np
import onnx
import pytest

from fastfx.errors import FastfxError
from fastfx.onnx import fold, fold_file
from tests.onnx.helpers import assert_same, checked_fold, operators, parse, ramp, run

MASKED = """g (float[batch, seq] x, float[batch, seq] mask) => (float[batch, M] y, int64[2] s)
    <float[batch, seq] h> {
    h = Mul(x, mask)
    y = Concat<axis = 1>(h, h)
    s = Shape(mask)
}"""


def valid_fold(model, **options):
    folded = fold(model, **options)
    onnx.checker.check_model(folded, full_check=True)
    return folded


def shapes(values):
    dims = {value.name: value.type.tensor_type.shape.dim for value in values}
    return {name: [d.dim_param or d.dim_value for d in dims[name]] for name in dims}


def report_of(model, folder, **options):
    onnx.save(model, folder / "model.onnx")
    return fold_file(folder / "model.onnx", folder / "out.onnx", **options)


@pytest.mark.parametrize(
    "options",
    [
        {"dims": {"batch": 2, "seq": 3}},
        {"input_shapes": {"x": [2, 3]}},
        {"input_shapes": {"x": [None, 3], "mask": [-1, 3]}, "dims": {"batch": 2}},
    ],
)
def test_a_named_dimension_is_fixed_everywhere(options):
    graph = valid_fold(parse(MASKED), **options).graph
    assert shapes(graph.input) == {"x": [2, 3], "mask": [2, 3]}
    assert shapes(graph.value_info) == {"h": [2, 3]}
    assert shapes(graph.output) == {"y": [2, 6], "s": [2]}
    assert [node.op_type for node in graph.node] == ["Mul", "Concat"]


def test_other_dimensions_stay_open():
    graph = valid_fold(parse(MASKED), dims={"seq": 3}).graph
    assert shapes(graph.output)["y"] == ["batch", 6]


@pytest.mark.parametrize("open_dim", [-1, "?", "None"])
def test_placeholders_are_no_names_and_outputs_get_their_sizes(open_dim):
    model = parse("g (float[1, 1] x) => (float[1, 1] y) { y = Transpose(x) }")
    for value in (model.graph.input[0], model.graph.output[0]):
        value.CopyFrom(onnx.helper.make_tensor_value_info(value.name, 1, [open_dim] * 2))
    assert shapes(valid_fold(model, input_shapes={"": [2, 5]}).graph.output) == {"y": [5, 2]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_shapes": {"x": [1, 128], "mask": [1, 64]}}, "'seq' cannot be both 128 and.*64"),
        ({"input_shapes": {"x": [1, 8]}, "dims": {"batch": 2}}, "'batch' cannot be both 2 and"),
        ({"input_shapes": {"": [1, 8]}}, "needs the name of one of its inputs: x, mask"),
        ({"dims": {"bach": 1}}, "no named dimension 'bach'.* batch, seq"),
        ({"dims": {"batch": -1}}, "size of 0 or more"),
        ({"outputs": ["hidden"]}, "no value 'hidden'"),
        ({"outputs": []}, "names none"),
        ({"size_limit": "big"}, "number of bytes"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, message):
    with pytest.raises(FastfxError, match=message):
        fold(parse(MASKED), **options)


def test_a_misspelt_option_lists_the_real_ones():
    with pytest.raises(TypeError, match=r"no option 'dim'.*dims"):
        fold(parse(MASKED), dim={"batch": 1})


def test_a_size_must_fit_an_inputs_default():
    model = parse("g (float[N] x, float[N] w) => (float[N] y) { y = Add(x, w) }", w=ramp(3))
    with pytest.raises(FastfxError, match=r"'w' has an initializer of another shape, \[3\]"):
        fold(model, dims={"N": 2})


LISTED = """g (float[2, 8] x, float[8, 8] w) => (float[2, 8] y) {
    tied = Identity(w) t = Transpose(tied) y = MatMul(x, t)
}"""


def test_initializers_that_are_inputs_fold_on_request():
    model = parse(LISTED, w=ramp(8, 8))
    folded = checked_fold(model, {"x": ramp(2, 8)}, constant_initializers=True)
    assert (operators(folded), list(shapes(folded.graph.input))) == ({"MatMul": 1}, ["x"])


def test_the_report_points_to_constant_initializers_only_if_that_helps(tmp_path):
    assert "--constant-initializers" in str(report_of(parse(LISTED, w=ramp(8, 8)), tmp_path))
    plain = parse("g (float[8] x, float[8] w) => (float[8] y) { y = Add(x, w) }", w=ramp(8))
    assert "--constant-initializers" not in str(report_of(plain, tmp_path))


HEADS = """g (float[N, 4] x, float[N, 4] labels, bool c) => (float[N, 4] y, float[N, 4] loss) {
    scale = Identity(w)
    hidden = Mul(x, scale)
    y = Relu(hidden)
    noise = RandomNormalLike(y)
    loss = If(c) <
        then_branch = t () => (float[N, 4] a) { unused = Neg(noise) a = Sub(y, labels) },
        else_branch = e () => (float[N, 4] b) { b = l.F(labels) }>
}
<domain: "l", opset_import: ["": 18]> F (p) => (q) { q = Neg(p) }"""


def test_outputs_keeps_only_what_they_need(tmp_path):
    report = report_of(parse(HEADS, domains=["l"], w=ramp(4)), tmp_path, outputs="y", check=True)
    folded = onnx.load(tmp_path / "out.onnx")
    onnx.checker.check_model(folded, full_check=True)
    assert operators(folded) == {"Mul": 1, "Relu": 1}
    assert list(shapes(folded.graph.input)) == ["x"]
    assert "are gone: labels, c" in str(report)


def test_outputs_cuts_at_any_value_and_declares_its_type():
    folded = valid_fold(parse(HEADS, domains=["l"], w=ramp(4)), outputs=["scale", "hidden", "x"])
    assert shapes(folded.graph.output) == {"scale": [4], "hidden": ["N", 4], "x": ["N", 4]}
    x = ramp(2, 4)  # An output that is an input may borrow its memory.
    assert_same(run(folded, x=x), [ramp(4), ramp(2, 4) * ramp(4), ramp(2, 4)])


CHAIN = """g (float[2] x) => (float[2] y) {
    c = Constant<value = float[2] {4, 9}>()
    same = Identity(c)
    [root] r = Sqrt(same)
    y = Add(x, r)
}"""


@pytest.mark.parametrize(
    ("skip", "left"),
    [
        ("Sqrt", {"Sqrt", "Add"}),
        (["root"], {"Sqrt", "Add"}),
        (["r"], {"Sqrt", "Add"}),
        (["Identity"], {"Identity", "Sqrt", "Add"}),
        (["Constant"], {"Constant", "Identity", "Sqrt", "Add"}),
    ],
)
def test_skipped_types_and_nodes_stay(skip, left):
    assert set(operators(checked_fold(parse(CHAIN), {"x": ramp(2)}, skip=skip))) == left


def test_a_name_to_skip_that_matches_nothing_is_noted(tmp_path):
    report = report_of(parse(CHAIN), tmp_path, skip=["Sqrt", "sqrt"])
    assert report.notes == ("there is no node to skip for 'sqrt'",)


def test_the_report_names_the_size_limit_that_helps(tmp_path):
    model = parse(
        "g (float[5000] x) => (float[5000] y) { e = Expand(one, n) y = Add(x, e) }",
        one=np.float32([1]),
        n=np.int64([5000]),
    )
    limit = int(str(report_of(model, tmp_path)).partition("--size-limit ")[2].split()[0])
    assert report_of(model, tmp_path, size_limit=limit).operators["Expand"] == (1, 0)


def test_metadata_is_stripped_from_nodes_at_any_depth():
    model = parse(HEADS, ir_version=10, domains=["l"], w=ramp(4))
    branch = model.graph.node[-1].attribute[0].g
    for node in (*model.graph.node, *branch.node, *model.functions[0].node):
        node.name, node.doc_string = f"to_{node.output[0]}", "a trace"
        node.metadata_props.add(key="stack", value="a trace")
    model.metadata_props.add(key="licence", value="kept")
    assert b"a trace" in fold(model).SerializeToString()
    stripped = valid_fold(model, strip_metadata=True)
    assert b"a trace" not in stripped.SerializeToString()
    assert (stripped.graph.node[0].name, stripped.metadata_props[0].value) == ("to_hidden", "kept")


@pytest.mark.parametrize("check", [False, True])
def test_a_dry_run_gives_the_same_report_and_writes_nothing(tmp_path, check):
    dry = report_of(parse(CHAIN), tmp_path, dry_run=True, check=check)
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]
    real = report_of(parse(CHAIN), tmp_path, check=check)
    assert dry.as_dict() == {**real.as_dict(), "files": ()}

"""`fastfx simplify` against other ONNX tools, and the rewriter against onnxscript's."""

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

import fastfx.onnx  # noqa: E402
from fastfx.onnx.io.loading import load_bytes  # noqa: E402
from fastfx.onnx.rules.checking import apply_rules  # noqa: E402
from fastfx.rewrite import Rule  # noqa: E402
from perf import onnx_models, onnx_tools  # noqa: E402

PEERS = {
    "onnxscript": """
import sys, onnx_ir, onnxscript.optimizer
model = onnx_ir.load(sys.argv[1])
onnxscript.optimizer.optimize(model)
onnx_ir.save(model, sys.argv[2])
""",
    "onnxslim": onnx_tools.ONNXSLIM,
    "onnxsim": onnx_tools.ONNXSIM,
}

IMAGES = np.random.default_rng(0).normal(size=(1, 3, 224, 224)).astype("f4")
MODELS = {
    "BERT-base": (onnx_models.save_bert, onnx_models.BERT_FEEDS),
    "ResNet-50": (onnx_models.save_resnet, {"x": IMAGES}),
}


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    yield from onnx_tools.saved(request.param, *MODELS[request.param], tmp_path_factory)


@pytest.mark.parametrize("peer", PEERS)
def test_simplify_file(race, benchmark, model, peer, tmp_path):
    onnx_tools.race_tools(race, benchmark, "simplify", model, peer, PEERS[peer], tmp_path, rounds=1)


def rule_functions():
    """Return 20 patterns with their replacements, which both rewriters take as they are."""
    pairs = [
        (lambda op, a, b: op.Add(a, op.Neg(b)), lambda op, a, b: op.Sub(a, b)),
        (lambda op, a, b: op.Sub(a, op.Neg(b)), lambda op, a, b: op.Add(a, b)),
        (lambda op, a, b: op.Mul(a, op.Reciprocal(b)), lambda op, a, b: op.Div(a, b)),
        (lambda op, a, b: op.Div(a, op.Reciprocal(b)), lambda op, a, b: op.Mul(a, b)),
        (lambda op, a, b: op.Mul(op.Neg(a), op.Neg(b)), lambda op, a, b: op.Mul(a, b)),
        (lambda op, a, b: op.Mul(op.Exp(a), op.Exp(b)), lambda op, a, b: op.Exp(op.Add(a, b))),
        (lambda op, a, b: op.Div(op.Exp(a), op.Exp(b)), lambda op, a, b: op.Exp(op.Sub(a, b))),
        (lambda op, a, b: op.Max(op.Neg(a), op.Neg(b)), lambda op, a, b: op.Neg(op.Min(a, b))),
        (lambda op, a, b: op.Neg(op.Sub(a, b)), lambda op, a, b: op.Sub(b, a)),
        (lambda op, a, b: op.Reciprocal(op.Div(a, b)), lambda op, a, b: op.Div(b, a)),
        (lambda op, a: op.Mul(a, op.Tanh(op.Softplus(a))), lambda op, a: op.Mish(a)),
        (lambda op, a: op.Div(op.Sin(a), op.Cos(a)), lambda op, a: op.Tan(a)),
        (lambda op, a: op.Sqrt(op.Mul(a, a)), lambda op, a: op.Abs(a)),
    ]
    absorbed = [("Abs", "Neg"), ("Cos", "Neg"), ("Cos", "Abs"), ("Cosh", "Neg")]
    absorbed += [(name, name) for name in ("Abs", "Relu", "Floor")]
    return pairs + [absorbing(*names) for names in absorbed]


def absorbing(outer, inner):
    return (
        lambda op, a: getattr(op, outer)(getattr(op, inner)(a)),
        lambda op, a: getattr(op, outer)(a),
    )


def tempting_model(size):
    """Return a chain of blocks, each with one of the patterns among nodes that do not match."""
    nodes = []

    class Adding:
        def __getattr__(self, op_type):
            def add(*inputs):
                nodes.append(onnx.helper.make_node(op_type, inputs, [f"v{len(nodes)}"]))
                return nodes[-1].output[0]

            return add

    op, x = Adding(), "x"
    while len(nodes) < size:
        for pattern, _ in rule_functions():
            gate = op.Sigmoid(x)
            a, b = op.Tanh(op.Mul(x, gate)), op.Erf(gate)
            inputs = (a, b)[: pattern.__code__.co_argcount - 1]
            x = op.Add(op.Atan(pattern(op, *inputs)), op.Sub(x, b))
    ends = [[onnx.helper.make_tensor_value_info(name, 1, [4])] for name in ("x", x)]
    graph = onnx.helper.make_graph(nodes, "chain", *ends)
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 18)])


@pytest.fixture(scope="module")
def rewriting():
    """The model, and the rules for onnxscript and for fastfx."""
    rewriter = pytest.importorskip("onnxscript.rewriter")
    theirs = [rewriter.RewriteRule(*pair) for pair in rule_functions()]
    ours = [Rule(*pair) for pair in rule_functions()]
    return tempting_model(50_000), rewriter.RewriteRuleSet(theirs), ours


def test_rules_on_a_loaded_model(race, rewriting):
    import onnx_ir

    proto, rule_set, rules = rewriting

    def theirs():
        loaded = onnx_ir.from_proto(proto)
        return lambda: rule_set.apply_to_model(loaded)

    def ours():
        loaded = load_bytes(proto.SerializeToString())
        return lambda: sum(apply_rules(loaded, rules).uses.values())

    race("20 rules on 50,000 ONNX nodes", "onnxscript's rewriter", theirs, ours, rounds=2)


def test_rules_from_proto_to_proto(race, rewriting):
    """fastfx also folds, merges and prunes, and onnxscript prunes."""
    from onnxscript.rewriter import rewrite

    proto, rule_set, rules = rewriting
    race(
        "20 rules on 50,000 ONNX nodes, ModelProto to ModelProto",
        "onnxscript's rewriter",
        lambda: lambda: rewrite(proto, rule_set),
        lambda: lambda: fastfx.onnx.simplify(proto, rules=rules, skip_rules="all"),
        lambda result: len(result.graph.node),
        rounds=2,
    )

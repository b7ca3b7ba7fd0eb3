"""Interpreter runs, frees, fails and can be extended as PyTorch's does."""

import copy
import gc
import operator
import traceback
import warnings
import weakref
from unittest import mock

import pytest
import torch
from torch import fx, nn
from torch.fx.passes.shape_prop import ShapeProp
from torch.fx.traceback import NodeSource, NodeSourceAction, get_current_meta, preserve_node_meta

REPLACED = ["torch.fx.interpreter:Interpreter.run_node", "torch.fx.interpreter:Interpreter.run"]

X = torch.linspace(-1, 1, 6).reshape(2, 3)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)
        self.gain = nn.Parameter(torch.ones(3))

    def forward(self, x, shift=1):
        y = torch.ops.aten.add.Tensor(self.linear(x).mul(self.gain), x, alpha=2)
        return {"all": torch.cat([y, x, y], dim=0)[: x.shape[0]] + shift}


def calling(function, *constants):
    graph = fx.Graph()
    graph.output(graph.call_function(function, (graph.placeholder("x"), *constants)))
    return fx.GraphModule({}, graph)


def test_results(switch):
    net = Net()
    interpreter = fx.Interpreter(fx.symbolic_trace(net))
    assert torch.equal(interpreter.run(X)["all"], net(X)["all"])
    assert torch.equal(interpreter.run(X, 5)["all"], net(X, 5)["all"])
    boxed = [X, 3]
    assert torch.equal(interpreter.boxed_run(boxed)["all"], net(X, 3)["all"]) and not boxed


def test_nested_inputs_are_flattened_unless_declined(switch):
    gm = fx.symbolic_trace(lambda xs: [xs["a"] + 1], concrete_args={"xs": {"a": fx.PH}})
    assert fx.Interpreter(gm).run({"a": 1}) == [2]
    assert fx.Interpreter(gm).run(1, enable_io_processing=False) == [2]


def test_an_initial_environment_skips_nodes(switch):
    gm = fx.symbolic_trace(lambda x: -x + 1)
    (negation,) = gm.graph.find_nodes(op="call_function", target=operator.neg)
    assert fx.Interpreter(gm).run(0, initial_env={negation: 41}) == 42


@pytest.mark.parametrize("collect", [False, True])
def test_values_live_equally_long(off_and_on, collect):
    class Watching(fx.Interpreter):
        def run_node(self, n):
            self.alive.append([node.name for node in self.env])
            return super().run_node(n)

    def lifetimes():
        interpreter = Watching(fx.symbolic_trace(Net()), garbage_collect_values=collect)
        interpreter.alive = []
        interpreter.run(X)
        state = vars(interpreter)
        return interpreter.alive, list(state), repr(state.get("user_to_last_uses"))

    stock, fast = off_and_on(lifetimes)
    assert stock == fast


STEPS = ["_set_current_node", "fetch_args_kwargs_from_env", "map_nodes_to_values", "call_function"]


@pytest.mark.parametrize("where", ["subclass", "instance", "class"])
@pytest.mark.parametrize("step", [*STEPS, "run_node"])
def test_overrides_see_every_call(off_and_on, step, where):
    def calls():
        seen, inherited = [], getattr(fx.Interpreter, step)

        def spy(self, *args):
            seen.append([type(arg) for arg in args])
            return inherited(self, *args)

        interpreter = type("Sub", (fx.Interpreter,), {})(fx.symbolic_trace(Net()))
        interpreter.run(X)
        owner = {"subclass": type(interpreter), "instance": interpreter, "class": fx.Interpreter}
        with mock.patch.object(
            owner[where], step, spy.__get__(interpreter) if where == "instance" else spy
        ):
            interpreter.run(X)
        return seen

    stock, fast = off_and_on(calls)
    assert stock == fast and fast


def test_operators_get_immutable_containers(off_and_on):
    def collect(*args):
        return args

    gm = calling(collect, [1, (2,)], {"a": [3]}, torch.Size([4]))
    stock, fast = off_and_on(lambda: [type(each) for each in fx.Interpreter(gm).run(0)])
    assert stock == fast


def out_of_order():
    gm = fx.symbolic_trace(lambda x: -x + 1)
    _, negation, addition, _ = gm.graph.nodes
    addition.append(negation)
    return gm


def fail(x, kind):
    try:
        raise OSError("context")
    except OSError:
        raise {"empty": ValueError(), "stop": StopIteration("early")}[kind]  # noqa: B904


@pytest.mark.parametrize("extra", [False, True])
@pytest.mark.parametrize(
    ("build", "inputs"),
    [
        (lambda: calling(operator.truediv, 0), (1,)),
        (lambda: calling(operator.getitem, "missing"), ({},)),
        (lambda: calling(operator.neg), ()),
        (lambda: calling(fail, "empty"), (1,)),
        (lambda: calling(fail, "stop"), (1,)),
        (lambda: calling(torch.ops.aten.view.default, [7]), (X,)),
        (out_of_order, (1,)),
    ],
)
def test_errors(off_and_on, build, inputs, extra):
    def error():
        interpreter = fx.Interpreter(build())
        interpreter.extra_traceback = extra
        try:
            interpreter.run(*inputs)
        except Exception as caught:
            innermost = traceback.extract_tb((caught.__cause__ or caught).__traceback__)[-1].name
            return repr(caught), repr(caught.__cause__), repr(caught.__context__), innermost

    stock, fast = off_and_on(error)
    assert stock == fast is not None


def test_a_failure_keeps_nothing_alive(switch):
    interpreter = fx.Interpreter(calling(fail, "empty"))
    value = X.clone()
    reference = weakref.ref(value)
    with pytest.raises(ValueError, match="While executing"):
        interpreter.run(value)
    del value, interpreter
    gc.collect()
    assert reference() is None


def test_warnings_point_to_the_same_place(off_and_on):
    def deprecated(x):
        warnings.warn("old", stacklevel=2)

    def place():
        with pytest.warns(UserWarning, match="old") as caught:
            fx.Interpreter(calling(deprecated)).run(1)
        return caught[0].filename, caught[0].lineno

    stock, fast = off_and_on(place)
    assert stock == fast


def test_the_current_node_is_known_while_it_runs(switch):
    def current(x):
        return get_current_meta()

    gm = calling(current)
    list(gm.graph.nodes)[1].meta["note"] = "mine"
    assert "note" not in fx.Interpreter(gm).run(1)
    with preserve_node_meta():
        meta = fx.Interpreter(gm).run(1)
        assert "note" not in get_current_meta()
    assert meta["note"] == "mine" and meta["from_node"][0].pass_name == "Interpreter_Interpreter"


def test_progress_is_shown_when_asked_for(switch, capsys):
    with mock.patch.object(fx.config, "disable_progress", False):
        fx.Interpreter(calling(operator.neg)).run(1)
    assert "%" in capsys.readouterr().err


def test_shape_propagation(switch):
    gm = fx.symbolic_trace(Net())
    ShapeProp(gm).propagate(X)
    assert gm.graph.find_nodes(op="call_method")[0].meta["tensor_meta"].shape == (2, 3)


def test_provenance_is_copied_deeply_and_keeps_its_sharing(switch):
    class Noted(NodeSource):
        pass

    node = fx.Graph().placeholder("x")
    shared = NodeSource(node, "first", NodeSourceAction.CREATE)
    source = NodeSource(node, "second")
    source.from_node = [shared, shared, Noted(node, "third")]
    source.extra = {"list": [1]}
    twin = copy.deepcopy(source)
    assert twin == source and list(vars(twin)) == list(vars(source))
    assert twin.from_node[0] is twin.from_node[1] is not shared
    assert twin.from_node[0].node_info is not shared.node_info
    assert type(twin.from_node[2]) is Noted and twin.from_node[2] is not source.from_node[2]
    assert twin.extra == source.extra and twin.extra["list"] is not source.extra["list"]

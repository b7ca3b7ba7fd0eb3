"""fastfx's own graphs against torch.fx's."""

import inspect
import operator
import pickle
import typing

import pytest

import fastfx
from tests import edits

torch = pytest.importorskip("torch")
fx = torch.fx
FUNCTIONS = [*edits.PLAIN, torch.relu, torch.ops.aten.add.Tensor, torch.ops.aten.mul]


@pytest.mark.parametrize("seed", range(60))
def test_random_edits_give_the_same_graph_users_and_code(seed):
    ours, theirs = edits.start(fastfx.Graph), edits.start(fx.Graph)
    for step in range(120):
        ours = edits.edit(ours, f"{seed} {step}", FUNCTIONS)
        theirs = edits.edit(theirs, f"{seed} {step}", FUNCTIONS)
        if step % 40 == 39:
            assert edits.describe(ours) == edits.describe(theirs)


@pytest.mark.parametrize(
    "ours, theirs", [(fastfx.Node, fx.Node), (fastfx.Graph, fx.Graph)], ids=["Node", "Graph"]
)
def test_public_methods_take_torchs_parameters(ours, theirs):
    # These build ATen nodes from symbolic shapes, which is work for a torch.fx graph.
    symbolic = ("create_s", "materialize_")
    for name, method in vars(theirs).items():
        if name.startswith(("_", *symbolic)):
            continue
        assert hasattr(ours, name)
        if inspect.isfunction(method):
            parameters = [
                list(inspect.signature(m).parameters) for m in (getattr(ours, name), method)
            ]
            assert parameters[0] == parameters[1]


def torch_flavoured(graph):
    x = graph.placeholder("x", torch.Tensor)
    y = graph.placeholder("y", typing.Optional[typing.List[int]], None)  # noqa: UP006, UP045
    options = {"dtype": torch.half, "device": torch.device("cpu"), "layout": torch.strided}
    cast = graph.call_function(torch.ops.aten._to_copy.default, (x,), options)
    cast.meta["val"] = torch.ones(1, 1)
    graph.call_function(torch.ops.aten.add_.Tensor, (cast, 1))
    graph.call_function(torch.ops.aten.mul.Tensor, (cast, 1))
    graph.call_function(torch.rand, (3,))
    graph.call_function(operator.setitem, (cast, (..., slice(None, y)), 0))
    shape = graph.call_function(getattr, (cast, "shape"))
    graph.output({"shape": shape, "gelu": graph.call_function(torch.nn.functional.gelu, (cast,))})
    return graph


def test_torch_functions_and_constants_are_written_alike():
    ours, theirs = torch_flavoured(fastfx.Graph()), torch_flavoured(fx.Graph())
    assert edits.describe(ours) == edits.describe(theirs)
    assert (
        ours.python_code("self", verbose=True).src == theirs.python_code("self", verbose=True).src
    )
    for mine, other in zip(ours.nodes, theirs.nodes, strict=True):
        details = {"include_tensor_metadata": True}
        assert mine.format_node(**details) == other.format_node(**details)


def test_dead_code_is_judged_alike():
    ours, theirs = torch_flavoured(fastfx.Graph()), torch_flavoured(fx.Graph())
    assert ours.eliminate_dead_code() and theirs.eliminate_dead_code()
    assert str(ours) == str(theirs)


def test_arguments_are_normalized_alike():
    def normalized(graph):
        node = graph.call_function(torch.nn.functional.relu, (graph.placeholder("x"),))
        return repr(node.normalized_arguments(torch.nn.Module(), normalize_to_only_use_kwargs=True))

    assert normalized(fastfx.Graph()) == normalized(fx.Graph())


def test_aten_operators_pickle():
    graph = torch_flavoured(fastfx.Graph())
    loaded = pickle.loads(pickle.dumps(graph))
    assert [n.target for n in loaded.nodes] == [n.target for n in graph.nodes]


def test_conversion_keeps_names_types_meta_and_calling_convention():
    class Model(torch.nn.Module):
        def forward(self, input, *, scale):
            return {"out": input["a"] * scale}

    args, kwargs = ({"a": torch.ones(2)},), {"scale": torch.ones(1)}
    original = torch.export.export(Model(), args, kwargs).module(check_guards=False).graph
    next(iter(original.nodes)).name = "input"
    ours = fastfx.from_fx(original)
    for graph in (ours, fastfx.to_fx(ours)):
        assert graph.python_code("self").src == original.python_code("self").src
        for node, source in zip(graph.nodes, original.nodes, strict=True):
            assert (node.name, node.type, node.meta.keys()) == (
                source.name,
                source.type,
                source.meta.keys(),
            )
            assert node.meta is not source.meta


def test_the_two_kinds_of_node_do_not_mix():
    foreign, graph = fx.Graph().placeholder("x"), fastfx.Graph()
    with pytest.raises(TypeError, match="from_fx"):
        graph.call_function(abs, ([foreign],))
    with pytest.raises(TypeError, match="expected a Node"):
        graph.erase_node(foreign)
    with pytest.raises(TypeError, match=r"torch\.fx\.Graph"):
        fastfx.from_fx(graph)
    assert not len(graph.nodes)


def test_pytree_looks_into_arguments():
    graph = fastfx.Graph()
    x = graph.placeholder("x")
    node = graph.call_function(torch.cat, ([x, x],), {"out": x})
    assert torch.utils._pytree.tree_leaves((node.args, node.kwargs)) == [x, x, x]


def test_a_converted_module_with_nested_layers_lints():
    traced = fx.symbolic_trace(torch.nn.Sequential(torch.nn.Sequential(torch.nn.ReLU())))
    module = fastfx.GraphModule(traced, fastfx.from_fx(traced.graph))
    assert not module.graph.eliminate_dead_code()


def test_map_arg_sees_torchs_nodes():
    assert fastfx.map_arg([fx.Graph().placeholder("x"), 1], lambda n: n.name) == ["x", 1]


def test_a_memory_format_pickles_at_the_protocol_of_torch_save():
    graph = fastfx.Graph()
    graph.output(torch.channels_last)
    assert pickle.loads(pickle.dumps(graph, 2)).output_node().args == (torch.channels_last,)

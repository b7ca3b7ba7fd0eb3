import copy
import operator
import random
from itertools import pairwise
from types import SimpleNamespace

import pytest

import fastfx
from fastfx import Graph, Node
from tests.edits import Pair


def chain(size):
    graph = Graph()
    node = graph.placeholder("x")
    for _ in range(size):
        node = graph.call_function(operator.add, (node, 1))
    graph.output(node)
    return graph


def names(nodes):
    return " ".join(node.name for node in nodes)


def test_arguments_become_immutable_and_fill_both_maps():
    graph = Graph()
    x, y = graph.placeholder("x"), graph.placeholder("y")
    node = graph.call_function(max, ([y, {"k": slice(x, y)}], Pair(x, 1)), {"key": [x]})
    assert node.all_input_nodes == list(node._input_nodes) == [y, x]
    assert x.users == y.users == {node: None}
    assert type(node.args[1]) is Pair
    with pytest.raises(TypeError, match="cannot be changed"):
        node.args[0].append(x)
    with pytest.raises(TypeError, match="cannot be changed"):
        node.kwargs["key"] = 1
    node.args = ()
    assert (node.all_input_nodes, y.users) == ([x], {})


def test_a_user_map_stays_current_once_it_is_read():
    graph = Graph()
    x = graph.placeholder("x")
    users = x.users
    made = [graph.call_function(abs, (x,)) for _ in range(20)]
    graph.erase_node(made.pop(3))
    assert list(users) == made


def test_names_are_unique_and_legal():
    graph = Graph()
    wishes = ["a", "a", "a_5", "a", "for", "1", "", "x.y", "sum", "a_" + "9" * 30]
    for wish in wishes:
        graph.create_node("get_attr", "w", name=wish)
    assert names(graph.nodes) == f"a a_1 a_5 a_6 for_1 _1 _unnamed x_y sum_1 {wishes[-1]}"


def test_insertion_points_nest_and_are_restored():
    graph = chain(1)
    x, add, _ = graph.nodes
    with graph.inserting_after(x):
        graph.get_attr("a")
        with graph.inserting_before(add):
            graph.get_attr("b")
            graph.get_attr("c")
        graph.get_attr("d")
    with graph.inserting_before():
        graph.get_attr("first")
    graph.get_attr("last")
    assert names(graph.nodes) == "first x d a b c add output last"


def test_an_insertion_point_outlives_its_anchor():
    graph = chain(0)
    with graph.inserting_before(graph.output_node()):
        anchor = graph.get_attr("anchor")
    with graph.inserting_before(anchor):
        graph.erase_node(anchor)
        graph.get_attr("w")
    assert names(graph.nodes) == names(reversed(list(reversed(graph.nodes)))) == "x w output"


def test_editing_while_iterating():
    graph = chain(3)
    seen = []
    for node in graph.nodes:
        seen.append(node)
        if node.name == "add":
            following = node.next
            following.replace_all_uses_with(node)
            graph.erase_node(following)
            with graph.inserting_after(node):
                graph.get_attr("new")
    assert names(seen) == "x add new add_2 output"


@pytest.mark.parametrize("seed", range(5))
def test_nodes_compare_by_position_after_crowded_insertions(seed):
    rng = random.Random(seed)
    graph = chain(2)
    anchor = graph.output_node()
    for _ in range(3000):
        with rng.choice([graph.inserting_before, graph.inserting_after])(anchor):
            node = graph.get_attr("w")
        anchor = node if rng.random() < seed / 4 else anchor
    nodes = list(graph.nodes)
    assert all(a < b and b > a and a <= a and not b <= a for a, b in pairwise(nodes))


def test_find_nodes_follows_edits():
    graph = chain(3)
    first, second, third = graph.find_nodes(op="call_function", target=operator.add)
    second.target = operator.mul
    first.op, first.target = "call_method", "relu"
    assert graph.find_nodes(op="call_function", target=operator.add) == [third]
    assert graph.find_nodes(op="call_function", target=operator.mul) == [second]
    assert graph.find_nodes(op="call_method", target="relu") == [first]
    assert graph.find_nodes(op="call_module") == []


def test_the_owners_hooks_hear_of_edits():
    heard = []
    graph = chain(1)
    x, add, _ = graph.nodes
    graph.owning_module = SimpleNamespace(
        _create_node_hooks=[lambda n: heard.append(f"create {n}")],
        _erase_node_hooks=[lambda n: heard.append(f"erase {n}")],
        _replace_hooks=[lambda old, new, user: heard.append(f"{old} to {new} in {user}")],
    )
    x.name = "y"
    add.replace_all_uses_with(x)
    graph.erase_node(add)
    graph.get_attr("w")
    assert heard == ["x to y in add", "add to y in output", "erase add", "create w"]


def test_overrides_of_create_node_and_erase_node_are_honoured():
    class Counting(Graph):
        created = 0

        def create_node(self, *args, **kwargs):
            self.created += 1
            return super().create_node(*args, **kwargs)

    graph = Counting()
    graph.output(graph.graph_copy(chain(2), {}))
    with graph.inserting_before(graph.output_node()):
        graph.get_attr("unused")
    erased = []
    graph.erase_node = lambda node: erased.append(node) or Graph.erase_node(graph, node)
    assert graph.eliminate_dead_code()
    assert (graph.created, names(erased)) == (5, "unused")
    assert copy.deepcopy(graph).created == 5


def test_a_node_subclass_can_join_a_graph():
    class Tagged(Node):
        tag = "mine"

    graph = chain(0)
    x, output = graph.nodes
    node = Tagged(graph, "tagged", "call_function", abs, (x,), {})
    output.prepend(node)
    output.args = (node,)
    graph.lint()
    assert len(graph.nodes) == 3
    assert "tagged = abs(x)" in graph.python_code("self").src


def test_deepcopy_keeps_tracer_types_and_meta():
    graph = Graph(tracer_cls=SimpleNamespace)
    x = graph.placeholder("x", int)
    output = graph.output(x, float)
    x.meta["shared"], output.meta["key"] = [], 1
    duplicate = copy.deepcopy(graph)
    new_x, new_output = duplicate.nodes
    assert duplicate._tracer_cls is SimpleNamespace
    assert (new_x.type, new_output.type, new_output.meta) == (int, float, {"key": 1})
    assert new_x.meta is not x.meta and new_x.meta["shared"] is x.meta["shared"]
    assert new_output.args == (new_x,)


def test_deepcopy_keeps_nodes_past_the_output():
    graph = chain(1)
    graph.call_function(abs, (graph.output_node().args[0],))
    assert str(copy.deepcopy(graph)) == str(graph)


def test_graph_copy_skips_mapped_nodes():
    source, graph = chain(2), Graph()
    copies = {next(iter(source.nodes)): graph.get_attr("w")}
    result, output = graph.graph_copy(source, copies, return_output_node=True)
    assert names(graph.nodes) == "w add add_1"
    assert result is copies[output.args[0]]


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda x, add: add.append(x), "before it has been defined"),
        (lambda x, add: setattr(add, "name", "x"), "two nodes"),
        (lambda x, add: setattr(add, "args", (Graph().placeholder("y"),)), "does not belong"),
        (lambda x, add: setattr(x, "op", "get_attr"), "nonexistent"),
    ],
)
def test_lint_names_the_fault(damage, message):
    graph = chain(1)
    graph.owning_module = SimpleNamespace()
    graph.lint()
    damage(*list(graph.nodes)[:2])
    with pytest.raises(RuntimeError, match=message):
        graph.lint()


def test_map_arg_and_map_aggregate():
    x = Graph().placeholder("x")
    nested = (x, [1, {"k": slice(x, 2)}], Pair(x, None))
    assert fastfx.map_arg(nested, repr) == ("x", [1, {"k": slice("x", 2)}], Pair("x", None))
    assert fastfx.map_aggregate(nested[1], str) == ["1", {"k": slice("x", "2", "None")}]


def test_print_tabular(capsys):
    chain(0).print_tabular()
    assert capsys.readouterr().out.splitlines()[-1] == "output       output  output  (x,)  {}"


def test_rewired_arguments_hash_like_an_equal_tuple():
    graph = fastfx.Graph()
    x, y = graph.placeholder("x"), graph.placeholder("y")
    node = graph.call_function(abs, (x,))
    hash(node.args)
    node.replace_input_with(x, y)
    assert node.args in {(y,)}

import copy
import operator
import pickle
from pathlib import Path

import pytest

from fastfx import FastfxError, Graph, Node
from fastfx.ir import pickling
from tests import edits

STORED = Path(__file__).with_name("graph_format_1.pickle")


class TaggedGraph(Graph):
    pass


class TaggedNode(Node):
    pass


def reload(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("seed", range(15))
def test_a_loaded_graph_is_the_same_and_goes_on_alike(seed):
    graph = edits.start(Graph)
    for step in range(80):
        graph = edits.edit(graph, f"{seed} {step}")
    loaded = reload(graph)
    for step in range(80, 100):
        graph, loaded = (edits.edit(each, f"{seed} {step}") for each in (graph, loaded))
    assert edits.describe(loaded) == edits.describe(graph)


def test_nodes_keep_their_identity_wherever_they_stand():
    graph = edits.start(Graph)
    x, output = graph.nodes
    x.meta["later"] = {output: graph}
    x.note = "ad hoc"
    for before, loaded, after in (reload((x, graph, output)), copy.deepcopy((x, graph, output))):
        assert [before, after] == list(loaded.nodes)
    node = reload(x)
    assert node.meta["later"] == {node.next: node.graph}
    assert node.note == "ad hoc"


def test_an_erased_node_in_meta_stays_erased():
    graph = edits.start(Graph)
    gone = graph.get_attr("w")
    graph.erase_node(gone)
    gone.meta["me"] = graph.output_node().meta["from"] = gone
    loaded = reload(graph).output_node().meta["from"]
    assert (loaded.name, loaded._erased, loaded.meta["me"]) == ("w", True, loaded)


def test_subclasses_and_their_attributes():
    graph = edits.start(TaggedGraph)
    graph.tag = 1
    graph.output_node().prepend(TaggedNode(graph, "w", "get_attr", "w", (), {}))
    loaded = reload(graph)
    assert (type(loaded), loaded.tag) == (TaggedGraph, 1)
    assert [type(node) for node in loaded.nodes] == [Node, TaggedNode, Node]


def test_format_1_still_loads():
    graph = pickle.loads(STORED.read_bytes())
    x, add, call, output = graph.nodes
    assert (x.type, x.meta, list(x.users)) == (int, {"next": add}, [call, add])
    assert (add.target, add.args) == (operator.add, (x, [1, {"k": slice(x, None)}]))
    assert (call.kwargs, output.meta["gone"]._erased) == ({"other": x}, True)
    assert graph.call_function(operator.add, (x, x)).name == "add_1"


def test_a_newer_format_is_refused_by_name():
    with pytest.raises(FastfxError, match="format 99"):
        pickling.restore_graph(99, Graph, 0, {})

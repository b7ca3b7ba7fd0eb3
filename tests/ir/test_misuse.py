"""Misuse raises, and leaves the graph as it was."""

import contextlib
import copy
import gc
import operator
import random
import sys
import threading
import weakref
from types import SimpleNamespace

import pytest

import fastfx
from fastfx import Graph, Node
from tests import edits

ERRORS = (TypeError, ValueError, AssertionError, AttributeError, LookupError, RuntimeError)


class Hostile:
    def __call__(self):
        pass

    def __hash__(self):
        raise ValueError("no hash")

    def __eq__(self, other):
        raise ValueError("no comparison")


def cyclic():
    items = []
    items.append(items)
    return items


def deep():
    items = ()
    for _ in range(20_000):
        items = (items,)
    return items


@pytest.fixture
def case():
    graph = Graph()
    x = graph.placeholder("x")
    add = graph.call_function(operator.add, (x, 1))
    erased = graph.get_attr("w")
    graph.erase_node(erased)
    graph.output(add)
    return SimpleNamespace(
        graph=graph,
        x=x,
        add=add,
        erased=erased,
        foreign=Graph().placeholder("y"),
        blank=Node.__new__(Node),
        loose=Node(graph, "loose", "get_attr", "w", (), {}),
    )


CHECKED_FIELDS = ["name", "op", "target", "args", "kwargs", "users", "graph", "next", "_prev"]
MISUSES = [
    *(f"add.{field} = 3" for field in CHECKED_FIELDS),
    *(f"del add.{field}" for field in (*CHECKED_FIELDS, "meta", "type", "_args")),
    "add.target = Hostile()",
    "add.args = (cyclic(),)",
    "add.kwargs = {'k': deep()}",
    "add.args = (x, blank)",
    "add.update_arg(5, x)",
    "add.insert_arg(5, x)",
    "add.insert_arg(0, cyclic())",
    "add.__init__(graph, 'a', 'get_attr', 'a', (), {})",
    "add.replace_all_uses_with(erased)",
    "add.replace_all_uses_with(cyclic())",
    "add.replace_all_uses_with(x, lambda user: 1 / None)",
    "add.replace_input_with(x, blank)",
    *(f"add.prepend({node})" for node in ("erased", "foreign", "blank", "None", "graph._root")),
    *(f"{node}.append(add)" for node in ("erased", "foreign", "blank", "loose")),
    *(f"graph.erase_node({node})" for node in ("x", "foreign", "blank", "loose", "graph._root")),
    *(f"graph.inserting_after({node})" for node in ("erased", "foreign", "blank", "loose", "3")),
    "graph.create_node('root', '')",
    "graph.create_node('nothing', 'x')",
    "graph.call_function('abs', (x,))",
    "graph.call_method(abs, (x,))",
    "graph.call_function(abs, [x])",
    "graph.call_function(abs, (x,), [1])",
    "graph.call_function(abs, (x,), name=3)",
    "graph.call_function(abs, (x, cyclic()))",
    "graph.call_function(Hostile(), (x,))",
    "graph.node_copy(blank)",
    "graph.node_copy(add, lambda n: 1 / None)",
    "graph.graph_copy(3, {})",
    "graph.graph_copy(graph, {})",
    "graph.find_nodes(op='call_function')",
    "graph.eliminate_dead_code(lambda n: 1 / None)",
    "graph.python_code('a; b')",
    "graph.__setstate__({'nodes': []})",
    "blank.users",
    "blank.args = ()",
    "copy.copy(add)",
    "copy.deepcopy(blank)",
    "fastfx.map_arg(deep(), abs)",
    "fastfx.map_aggregate(cyclic(), abs)",
]


@pytest.mark.parametrize("statement", MISUSES)
def test_misuse_raises_and_changes_nothing(case, statement):
    before = copy.deepcopy(case.graph)
    with pytest.raises(ERRORS):
        exec(statement, globals() | vars(case))
    assert edits.describe(case.graph) == edits.describe(before)


@pytest.mark.parametrize("bad", ["erased", "foreign"])
@pytest.mark.parametrize("use", [Graph.lint, copy.deepcopy, lambda g: g.python_code("self")])
def test_a_stray_input_is_named(case, bad, use):
    stray = getattr(case, bad)
    case.add.args = (stray, 1)
    with pytest.raises(fastfx.GraphError, match=f"add uses {stray}"):
        use(case.graph)


def test_a_failing_creation_hook_leaves_no_trace(case):
    case.graph.owning_module = SimpleNamespace(_create_node_hooks=[lambda node: 1 / 0])
    with pytest.raises(ZeroDivisionError):
        case.graph.call_function(abs, (case.x,))
    assert list(case.x.users) == [case.add]


def test_a_creation_hook_may_place_the_node(case):
    case.graph.owning_module = SimpleNamespace(_create_node_hooks=[case.x.append])
    assert case.graph.call_function(abs, (case.x,)) is case.x.next
    assert len(case.graph.nodes) == len(list(case.graph.nodes)) == 4


@pytest.mark.filterwarnings("ignore:.*erased already")
@pytest.mark.parametrize("seed", range(25))
def test_hooks_that_edit_the_graph_leave_its_list_sound(seed):
    rng = random.Random(seed)
    graph, busy = edits.start(Graph), []

    def meddle(*nodes, **others):
        if not busy:
            busy.append(True)
            with contextlib.suppress(*ERRORS):
                if nodes and rng.random() < 0.3:
                    graph.erase_node(nodes[0])
                edits.edit(graph, rng.random())
            busy.pop()

    hooks = {f"_{kind}_hooks": [meddle] for kind in ("create_node", "erase_node", "replace")}
    graph.owning_module = SimpleNamespace(**hooks)
    for _ in range(100):
        with contextlib.suppress(*ERRORS):
            edits.edit(graph, rng.random())
    nodes = list(graph.nodes)
    assert nodes[::-1] == list(reversed(graph.nodes))
    assert len(nodes) == len(graph.nodes)


def test_threads_on_separate_graphs():
    def build(results):
        graph = edits.start(Graph)
        for step in range(300):
            graph = edits.edit(graph, step)
        results.append(edits.describe(graph))

    results, thresholds = [], gc.get_threshold()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        threads = [threading.Thread(target=build, args=(results,)) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    build(results)
    assert results == [results[-1]] * 5
    assert gc.get_threshold() == thresholds


def test_a_freed_graph_releases_all_that_it_held():
    class Payload:
        def __call__(self):
            pass

    def cycle(payload):
        graph = edits.start(Graph)
        for step in range(60):
            graph = edits.edit(graph, step)
        with graph.inserting_before(graph.output_node()):
            graph.call_function(payload, ([payload],), {"k": payload}).meta["k"] = payload
        edits.describe(copy.deepcopy(graph))
        return weakref.ref(graph)

    payload = Payload()
    cycle(payload)
    gc.collect()
    counts = sys.getrefcount(payload), sys.getrefcount(operator.add)
    graphs = [cycle(payload) for _ in range(10)]
    gc.collect()
    assert not any(graph() for graph in graphs)
    assert (sys.getrefcount(payload), sys.getrefcount(operator.add)) == counts

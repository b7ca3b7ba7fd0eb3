"""Node and Graph behave alike with the switch off and on."""

import copy
import gc
import logging
import operator
import pickle
import re
import warnings
import weakref
from unittest import mock

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule
from torch import fx

import fastfx
from fastfx.ir.layout import FIELDS
from tests import edits

REPLACED = ["torch.fx.graph:Graph.create_node"]

aten = torch.ops.aten
FUNCTIONS = [*edits.PLAIN, torch.relu, aten.add.Tensor, aten.mul]


def small():
    graph = fx.Graph()
    x = graph.placeholder("x")
    add = graph.call_function(operator.add, (x, 1))
    unused = graph.call_function(aten.neg.default, (x,))
    graph.output(add)
    return graph, x, add, unused


class Switching(RuleBasedStateMachine):
    """One graph is edited as the switch goes on and off. Its twin replays that with it off."""

    def __init__(self):
        super().__init__()
        self.graph = edits.start(fx.Graph)
        self.seeds = []

    @rule(seed=st.integers(0, 10**6), on=st.booleans())
    def edit(self, seed, on):
        (fastfx.install if on else fastfx.uninstall)()
        for step in range(seed, seed + 12):
            self.seeds.append(step)
            self.graph = edits.edit(self.graph, step, FUNCTIONS)

    def teardown(self):
        described = edits.describe(self.graph)
        fastfx.uninstall()
        twin = edits.start(fx.Graph)
        for seed in self.seeds:
            twin = edits.edit(twin, seed, FUNCTIONS)
        assert described == edits.describe(self.graph) == edits.describe(twin)


TestSwitching = Switching.TestCase
TestSwitching.settings = settings(
    max_examples=15, stateful_step_count=10, derandomize=True, database=None, deadline=None
)


def test_random_edits(off_and_on):
    def run():
        described = []
        for seed in range(30):
            graph = edits.start(fx.Graph)
            for step in range(100):
                graph = edits.edit(graph, f"{seed} {step}", FUNCTIONS)
            described.append(edits.describe(graph))
        return described

    stock, fast = off_and_on(run)
    assert stock == fast


def test_ordinary_work_is_not_handed_over(installed):
    before = fastfx.status().handovers
    graph, x, add, _ = small()
    with graph.inserting_after(add):
        add.replace_all_uses_with(graph.node_copy(add))
    x.name, add.target, add.meta = "y", operator.mul, {}
    graph.eliminate_dead_code()
    copy.deepcopy(graph).python_code("self", verbose=True)
    assert fastfx.status().handovers == before


@pytest.mark.parametrize("frozen", [False, True])
def test_uninstall_leaves_plain_nodes(frozen):
    with fastfx.install():
        graph, x, add, unused = small()
        graph.erase_node(unused)
        create = graph.call_function
        if frozen:
            gc.freeze()
    gc.unfreeze()
    late = create(abs, (x,))
    assert (x.users, add._input_nodes, unused.users) == ({add: None, late: None}, {x: None}, {})
    assert late._input_nodes == {x: None}
    assert [node.meta for node in (x, add, unused, late)] == [{}] * 4


def test_the_namespace_knows_each_node_by_its_first_name(off_and_on):
    def run():
        graph, x, add, unused = small()
        graph.erase_node(unused)
        x.name = "y"
        add._rename("total")
        graph.call_function(abs, (x,))
        tables = [each._graph_namespace._obj_to_name for each in (graph, copy.deepcopy(graph))]
        assert type(pickle.loads(pickle.dumps(tables[1]))) is dict
        return [[(node.name, name) for node, name in table.items()] for table in tables]

    stock, fast = off_and_on(run)
    assert stock == fast


def test_a_graph_does_not_keep_its_former_owner(switch):
    graph, x, *_ = small()
    former = weakref.ref(fx.GraphModule({}, graph))
    graph.erase_node(graph.call_function(abs, (x,)))
    graph.owning_module = None
    gc.collect()
    assert former() is None


def test_arguments_that_were_read_before_an_edit_stay_as_they_were(switch):
    graph, x, add, unused = small()
    held, y = add.args, graph.placeholder("y")
    x.replace_all_uses_with(y)
    assert (held, add.args, unused.args) == ((x, 1), (y, 1), (y,))
    add.__setattr__("".join(["ar", "gs"]), held)  # a name that is not interned
    assert (list(x.users), list(y.users)) == ([add], [unused])


def test_wrappers_in_the_graphs_dict_see_every_edit(switch):
    graph, x, add, _ = small()
    seen = []
    for name in ("create_node", "erase_node"):
        inner = getattr(graph, name)
        vars(graph)[name] = lambda *a, inner=inner, **k: seen.append(str(a[0])) or inner(*a, **k)
    with graph.inserting_after(add):
        graph.call_function(abs, (x,))
        graph.node_copy(add)
    graph.eliminate_dead_code()
    assert seen == ["call_function", "call_function", "neg_default", "abs_1", "add_1"]


def test_subclass_and_class_overrides(switch):
    class Prefixing(fx.Graph):
        def _target_to_str(self, target):
            return f"my_{super()._target_to_str(target)}"

    assert Prefixing().call_function(abs, (1,)).name == "my_abs"
    graph, _, _, unused = small()
    with mock.patch.object(fx.Node, "is_impure", lambda *_: True):
        assert not graph.eliminate_dead_code()
    unused.is_impure = lambda *_: True
    assert not graph.eliminate_dead_code()
    with mock.patch.object(fx.graph._Namespace, "create_name", lambda *_: "same"):
        assert graph.get_attr("w").name == "same"


def test_users_can_be_mutated_assigned_and_shared(switch):
    graph, x, add, unused = small()
    x.users.pop(unused)
    assert list(x.users) == [add]
    unused.users = x.users
    node = graph.call_function(abs, (x,))
    assert list(unused.users) == [add, node]


def test_inputs_do_not_follow_a_raw_write_to_args(switch):
    _, x, add, unused = small()
    add._args = (unused,)
    assert add.all_input_nodes == [x]
    add.args = ()
    assert list(x.users) == [unused]


def test_private_fields_and_ad_hoc_attributes(switch):
    graph, x, add, unused = small()
    loose = fx.Node(None, "loose", "call_function", abs, ([x],), {})
    loose.target, add.note, graph.note = max, 1, 2
    assert (loose in x.users, add.note, graph.note) == (True, 1, 2)
    assert (min(unused, x, add), max(unused, x, add)) == (x, unused)
    assert unused.next.next.op == "root"
    add._rename("x")
    graph.erase_node(unused)
    assert (add.name, unused._erased, graph._len) == ("x_1", True, 3)
    table = graph._find_nodes_lookup_table
    assert add in table and unused not in table and loose not in table
    add._remove_from_list()
    assert x.next.op == "output"


def test_used_names_can_be_replaced(switch):
    graph, x, *_ = small()
    graph._graph_namespace._used_names = graph._graph_namespace._used_names | {"sin"}
    assert graph.call_function(torch.sin, (x,)).name == "sin_1"


def test_hooks(switch):
    graph, x, add, _ = small()
    module, heard = fx.GraphModule({}, graph), []
    module._register_create_node_hook(lambda n: heard.append((n.name, n.next is n, n in x.users)))
    module._register_erase_node_hook(lambda n: heard.append((n.name, n._erased)))
    module._register_replace_node_hook(lambda old, new, user: heard.append((old.name, new)))
    with graph.inserting_after(add):
        new = graph.call_function(abs, (x,))
    add.replace_all_uses_with(new)
    new.name = "renamed"
    graph.erase_node(add)
    assert heard == [("abs_1", True, True), ("add", "abs_1"), ("abs_1", "renamed"), ("add", False)]


def test_dead_code_in_child_graphs_and_its_log(switch, caplog):
    child = fx.GraphModule({}, small()[0])
    graph = fx.Graph()
    graph.output(graph.get_attr("child"))
    fx.GraphModule({"child": child}, graph)
    assert graph.eliminate_dead_code()
    assert "neg" not in child.code
    with caplog.at_level(logging.INFO, fx.graph.log.name), mock.patch.object(fx.graph.log, "info"):
        small()[0].eliminate_dead_code()
        assert fx.graph.log.info.call_args.args[1] == {"neg_default"}


def symbolic_size():
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return ShapeEnv().create_unbacked_symint()


ODDITIES = [
    "graph.call_function('abs', (x,))",
    "graph.call_function(abs, [x])",
    "graph.call_function(abs, (x,), 3)",
    "graph.call_function(abs, ([symbolic_size()],))",
    "graph.call_function(operator.itemgetter(0), (x,))",
    "graph.call_function(abs, name='a\\n'); graph.call_function(abs, name='a_٣')",
    "graph.get_attr('w_' + '9' * 20); graph.get_attr('w'); graph.get_attr('w')",
    "graph.create_node('nothing', 'x')",
    "graph.erase_node(x)",
    "graph.erase_node(small()[3])",
    "graph.erase_node(unused); graph.erase_node(unused)",
    "graph.erase_node(unused); graph.inserting_before(unused); graph.get_attr('w')",
    "graph.inserting_after(small()[1])",
    "graph.find_nodes(op='call_function')",
    "graph.node_copy(add, lambda n: 1 / 0)",
    "add.append(x); graph.lint()",
    "add.append(x); copy.deepcopy(graph)",
    "add.name = 'x'; graph.lint()",
    "add.op = 'nothing'; graph.lint()",
    "add.target = 'text'; graph.python_code('self')",
    "add.target = []",
    "add.args = [x, 2]",
    "graph.erase_node(unused); add.__class__ = type('Sub', (fx.Node,), {})",
    "add.graph = small()[0]; graph.lint()",
    "add.prepend(small()[1])",
    "add.prepend(3)",
    "add.meta['k'] = x.meta['k'] = 1; add.replace_all_uses_with(x, propagate_meta=True)",
    "add.replace_all_uses_with((x, 1))",
    "fx.GraphModule({}, graph); graph.get_attr('missing'); graph.lint()",
    "fx.Node(graph, 'n', 'call_method', abs, (), {})",
]


@pytest.mark.parametrize("statement", ODDITIES)
def test_errors_and_warnings_are_pytorchs(off_and_on, statement):
    def attempt():
        graph, x, add, unused = small()
        error = None
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                exec(statement, globals() | locals())
            except Exception as raised:
                error = type(raised), str(raised), raised.__context__
        nodes = [(n.name, n.args, list(n.users)) for n in graph.nodes]
        return repr((error, [(str(w.message), w.filename, w.lineno) for w in caught], nodes))

    stock, fast = (re.sub("0x[0-9a-f]+", "", text) for text in off_and_on(attempt))
    assert stock == fast


USES = [
    "graph.lint()",
    "graph.python_code('self')",
    "copy.deepcopy(graph)",
    "graph.eliminate_dead_code()",
    "graph.call_function(abs, (add,))",
    "add.args = (x,)",
    "x.replace_all_uses_with(unused)",
    "graph.inserting_before(add); graph.node_copy(add)",
    "add.users, add._input_nodes, add.all_input_nodes",
]


@pytest.mark.parametrize("field", FIELDS)
@pytest.mark.parametrize("damage", ["del add.{}", "add.{} = 3", "add.{} = (3, None)"])
def test_a_damaged_node_gives_ordinary_exceptions(installed, field, damage):
    raised = set()
    for use in USES:
        graph, x, add, unused = small()
        try:
            exec(f"{damage.format(field)}; {use}", globals() | locals())
        except Exception as error:
            raised.add(type(error))
    ordinary = (TypeError, AttributeError, AssertionError, RuntimeError, KeyError, ValueError)
    assert all(issubclass(kind, ordinary) for kind in raised)
    assert raised or field in ("type", "meta", "_repr_fn", "_args", "users")


def test_pickles_cross_the_switch():
    def make():
        graph = edits.start(fx.Graph)
        for step in range(12):
            graph = edits.edit(graph, step)
        return graph

    stock = pickle.dumps(make())
    with fastfx.install():
        fast = pickle.dumps(make())
        loaded = edits.describe(pickle.loads(stock))
    assert b"fastfx" not in fast
    assert loaded == edits.describe(pickle.loads(fast)) == edits.describe(make())

"""pytree's functions, off against on."""

import collections
import copy
import dataclasses
import pickle
import random

import pytest
import torch
from torch.fx.immutable_collections import immutable_dict, immutable_list
from torch.utils import _pytree as pytree

from fastfx.torch import dropin

REPLACED = [
    f"torch.utils._pytree:{name}"
    for name in ("tree_flatten", "tree_leaves", "tree_map", "tree_any", "TreeSpec.unflatten")
]
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    items: list


class Unregistered(list):
    pass


pytree.register_pytree_node(Box, lambda box: (box.items, "box"), lambda items, _: Box(list(items)))

CONTAINERS = [
    *(tuple, list, immutable_list, Box, Unregistered, collections.deque),
    lambda items: dict(enumerate(items)),
    lambda items: immutable_dict(enumerate(items)),
    lambda items: collections.OrderedDict(enumerate(items)),
    lambda items: collections.defaultdict(int, enumerate(items)),
    lambda items: Pair(items, None),
]


def random_tree(draw, depth=4):
    if not depth or draw.random() < 0.25:
        return draw.choice([1, 2, 0.5, "a", None, torch.Size([2])])
    return draw.choice(CONTAINERS)([random_tree(draw, depth - 1) for _ in range(draw.randrange(4))])


def everything(tree, is_leaf):
    seen = []

    def note(leaf):
        seen.append(leaf)
        return leaf == 2

    leaves, spec = pytree.tree_flatten(tree, is_leaf)
    results = [
        (leaves, spec, spec.num_nodes, spec.num_leaves, spec.num_children, hash(spec)),
        [pytree.tree_unflatten(iter(leaves), each) for each in (spec, copy.deepcopy(spec))],
        (pytree.tree_leaves(tree, is_leaf), pytree.arg_tree_leaves(tree, 1, key=tree)),
        pytree.tree_is_leaf(tree, is_leaf),
        pytree.tree_map(lambda a, b: (a, b), tree, tree, is_leaf=is_leaf),
    ]
    for name in ("map", "map_", "any", "all"):
        results.append(getattr(pytree, f"tree_{name}")(note, tree, is_leaf=is_leaf))
    for name in ("map_only", "map_only_", "any_only", "all_only"):
        for types in (int, (str, float), int | str, *[callable] * name.startswith("map")):
            results.append(getattr(pytree, f"tree_{name}")(types, note, tree, is_leaf))
    return repr((results, seen))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("is_leaf", [None, lambda node: isinstance(node, dict)])
def test_random_trees_give_the_same_results_in_the_same_order(off_and_on, is_leaf):
    trees = [random_tree(random.Random(seed)) for seed in range(150)]
    stock, fast = off_and_on(lambda: [everything(tree, is_leaf) for tree in trees])
    assert stock == fast


def test_a_map_sees_the_tree_as_it_was_and_gives_new_containers(switch):
    tree = [1, [2]]
    mapped = pytree.tree_map(lambda leaf: tree[1].append(0) or leaf, tree)
    assert (mapped, tree) == ([1, [2]], [1, [2, 0, 0]])


def test_deep_and_cyclic_trees(switch):
    deep = 1
    for _ in range(200):
        deep = [deep]
    assert pytree.tree_unflatten(*pytree.tree_flatten(deep)) == pytree.tree_map(abs, deep) == deep
    assert pytree.tree_leaves(deep) == [1] and pytree.tree_any(bool, deep)
    cycle = []
    cycle.append(cycle)
    for call in (pytree.tree_flatten, pytree.tree_leaves, lambda t: pytree.tree_all(bool, t)):
        with pytest.raises(RecursionError):
            call(cycle)


def test_errors_are_pytorchs(switch):
    spec = pytree.tree_structure([1, 2])
    with pytest.raises(ValueError, match="holds 2 items"):
        spec.unflatten([1])
    with pytest.raises(TypeError, match="instance of PyTreeSpec"):
        pytree.tree_unflatten([1], None)
    with pytest.raises(TypeError, match="must be a type"):
        pytree.tree_map_only(None, abs, [])
    assert pickle.loads(pickle.dumps(pytree.tree_structure([]))).num_nodes == 1


def test_a_builtin_container_that_is_registered_anew_is_honoured(switch, monkeypatch):
    rules = pytree.SUPPORTED_NODES[list]._replace(flatten_fn=lambda items: (items[::-1], None))
    monkeypatch.setitem(pytree.SUPPORTED_NODES, list, rules)
    assert pytree.tree_leaves([1, 2]) == [2, 1]


@pytest.mark.parametrize("breaks", [False, True])
@pytest.mark.parametrize("verify", [False, True])
def test_dynamo_traces_code_that_calls_pytree(breaks, verify):
    def sine(x):
        if breaks:
            torch._dynamo.graph_break()
        return x.sin()

    def function(tree):
        leaves, spec = pytree.tree_flatten(pytree.tree_map_only(torch.Tensor, sine, tree))
        return pytree.tree_unflatten(
            [leaf * len(pytree.tree_leaves(tree)) for leaf in leaves], spec
        )

    def graphs():
        found = []
        torch.compiler.reset()
        compiled = torch.compile(
            function, backend=lambda gm, _: found.append(gm.print_readable(False)) or gm
        )
        results = [repr(compiled({"a": torch.ones(2), "b": [torch.ones(3)]})) for _ in range(2)]
        return found, results

    stock = graphs()
    with dropin.install(verify=verify):
        assert "pytree" in dropin.status().active
        assert graphs() == stock


@pytest.mark.filterwarnings("error:Dynamo detected")
def test_dynamo_does_not_trace_the_drop_ins_own_code(installed):
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x: torch.fx.symbolic_trace(torch.nn.ReLU())(x) + 1, backend="eager"
    )
    assert compiled(torch.ones(1)).item() == 2

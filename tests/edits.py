"""Random edits that any graph with torch.fx's interface can take. A seed fixes the edit."""

import collections
import copy
import math
import operator
import random

Pair = collections.namedtuple("Pair", "left right")

BINARY = [operator.add, operator.mul, operator.getitem, operator.lt, operator.iadd, operator.and_]
PLAIN = [abs, max, math.sqrt, operator.index]
NAMES = ["z", "add", "add_2", "add_007", "a.b", "2d", "", "for", "print", "_1", "MyName", "é"]
CONSTANTS = [0, 1, -2, 1.5, math.inf, True, None, "text", "it's\n", ..., range(3), 1 + 2j]


def argument(rng, nodes, depth=0):
    roll = rng.random()
    if nodes and roll < 0.55:
        return rng.choice(nodes)
    if roll < 0.8 or depth > 1:
        return rng.choice(CONSTANTS)
    items = [argument(rng, nodes, depth + 1) for _ in range(3)]
    some = items[: rng.randrange(4)]
    forms = [some, tuple(some), dict(zip("abc", some, strict=False)), slice(*items)]
    return rng.choice(forms if depth else [*forms, Pair(*(rng.choice(nodes or [0]) for _ in "ab"))])


def arguments(rng, nodes):
    args = tuple(argument(rng, nodes) for _ in range(rng.randrange(1, 4)))
    return args, {key: argument(rng, nodes) for key in rng.sample("pqr", rng.choice([0, 0, 2]))}


def create(rng, graph, nodes, functions):
    kind = rng.choice(["binary", "binary", "function", "method", "module", "attr", "input"])
    name = rng.choice([None, None, *NAMES[: rng.choice([1, 4, len(NAMES)])]])
    type_expr = rng.choice([None, None, None, int, list[int]])
    args, kwargs = arguments(rng, nodes)
    if kind == "input" or not nodes:
        return graph.placeholder(rng.choice(["x", "y", "input"]), type_expr)
    if kind == "binary":
        operands = (rng.choice(nodes), args[0])
        return graph.call_function(rng.choice(BINARY), operands, None, type_expr, name)
    if kind == "function":
        return graph.call_function(rng.choice(functions), args, kwargs, type_expr, name)
    if kind == "method":
        method = rng.choice(["relu", "__neg__", "toList"])
        return graph.call_method(method, (rng.choice(nodes), *args), kwargs)
    if kind == "module":
        return graph.create_node("call_module", rng.choice(["fc", "net.0"]), args, kwargs, name)
    return graph.get_attr(rng.choice(["w", "net.0.weight"]))


def change(rng, graph, node, earlier, functions):
    """Edit one node, keeping the graph sorted."""
    kind = rng.randrange(11)
    open_call = node.op == "call_module" or node.target in functions
    args, kwargs = arguments(rng, earlier)
    if kind == 0 and open_call:
        node.args = args
    elif kind == 1 and open_call:
        node.kwargs = kwargs
    elif kind == 2 and open_call:
        node.update_arg(-1, args[0])
        node.update_kwarg("p", args[-1])
    elif kind == 3 and open_call:
        node.insert_arg(rng.randint(0, len(node.args)), rng.choice(earlier or [0]))
    elif kind == 4 and node.target in functions:
        node.target = rng.choice(functions)
    elif kind == 5 and earlier:
        accept = rng.choice([None, lambda user: len(user.name) % 2])
        node.replace_all_uses_with(rng.choice(earlier), accept)
    elif kind == 6 and node.all_input_nodes:
        node.replace_input_with(rng.choice(node.all_input_nodes), rng.choice(earlier))
    elif kind == 7 and not node.users:
        graph.erase_node(node)
    elif kind == 8 and node.op != "placeholder":
        node._rename(rng.choice(NAMES[:5]))
    elif kind == 9 and node.all_input_nodes:
        max(node.all_input_nodes).append(node)
    elif kind == 10:
        node.meta["mark"] = rng.random()
        with graph.inserting_after(node):
            graph.node_copy(node)


def start(graph_cls):
    graph = graph_cls()
    graph.output(graph.placeholder("x"))
    return graph


def edit(graph, seed, functions=PLAIN):
    """Make one edit, and return the graph, which may now be a copy."""
    rng = random.Random(seed)
    *nodes, output = graph.nodes
    at = rng.randrange(len(nodes))
    roll = rng.random()
    if roll < 0.3:
        with graph.inserting_before(output):
            create(rng, graph, nodes, functions)
    elif roll < 0.45:
        with graph.inserting_after(nodes[at]):
            create(rng, graph, nodes[: at + 1], functions)
            create(rng, graph, nodes[: at + 1], functions)
    elif roll < 0.9:
        change(rng, graph, nodes[at], nodes[:at], functions)
    elif roll < 0.96:
        output.args = ([nodes[0], *rng.sample(nodes, min(4, len(nodes)))],)
    elif roll < 0.98:
        graph.eliminate_dead_code(lambda n: n.op in ("placeholder", "output", "call_module"))
    else:
        return copy.deepcopy(graph)
    return graph


def describe(graph):
    """Everything that must agree. Reading it makes the user maps, so do not do it at each step."""
    graph.lint()
    nodes = list(graph.nodes)
    code = graph.python_code("self")
    calls = {n.target: None for n in nodes if n.op == "call_function"}
    return {
        "source": code.src,
        "lines": (code._lineno_map, code._prologue_start),
        "globals": [(name, id(value)) for name, value in code.globals.items()],
        "inputs": [repr(n.all_input_nodes) for n in nodes],
        "text": str(graph),
        "nodes": [(n.name, repr(list(n.users)), n.meta, n.type) for n in nodes],
        "length": len(graph.nodes),
        "sorted": sorted(nodes, reverse=True) == nodes[::-1],
        "found": [repr(graph.find_nodes(op="call_function", target=target)) for target in calls],
        "attributes": repr(graph.find_nodes(op="get_attr", target="w")),
    }

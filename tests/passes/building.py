"""A short way to write graph modules in tests."""

import inspect

import fastfx


class Builder:
    """`b(f, x)` adds a call of a function, or of a method if `f` is a name. `b.w` reads `w`."""

    def __init__(self, graph):
        self._graph = graph

    def __call__(self, target, *args, **kwargs):
        op = "call_method" if isinstance(target, str) else "call_function"
        return self._graph.create_node(op, target, args, kwargs)

    def __getattr__(self, name):
        return self._graph.get_attr(name)


def graph_of(body, graph_class=fastfx.Graph):
    """Return the graph of `body(builder, *placeholders)`."""
    graph = graph_class()
    inputs = [graph.placeholder(name) for name in list(inspect.signature(body).parameters)[1:]]
    graph.output(body(Builder(graph), *inputs))
    return graph


def module_of(body, **attributes):
    return fastfx.GraphModule(attributes, graph_of(body))


def calls(subject):
    """Return the names of the targets that a module or graph calls, in order."""
    nodes = getattr(subject, "graph", subject).nodes
    return [getattr(n.target, "__name__", n.target) for n in nodes if n.op.startswith("call")]

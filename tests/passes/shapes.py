"""Graphs of the shapes on which passes turn quadratic. Half of each is constant or repeated."""

import operator

import fastfx


def chain(size):
    graph = fastfx.Graph()
    x, w = graph.placeholder("x"), graph.get_attr("w")
    for _ in range(size // 4):
        w = graph.call_function(operator.neg, (w,))
        graph.call_function(operator.sub, (x, w))
        x = graph.call_function(operator.neg, (graph.call_function(operator.sub, (x, w)),))
    graph.output(x)
    return graph


def many_users(size):
    graph = fastfx.Graph()
    x, w = graph.placeholder("x"), graph.get_attr("w")
    for k in range(size // 2):
        last = graph.call_function(operator.sub, (x, graph.call_function(pow, (w, k // 2))))
    graph.output(last)
    return graph


def many_inputs(size):
    graph = fastfx.Graph()
    x, w = graph.placeholder("x"), graph.get_attr("w")
    parts = [graph.call_function(operator.sub, (w if k % 2 else x, k // 4)) for k in range(size)]
    graph.call_function(len, (parts,))
    graph.output(graph.call_function(len, (parts,)))
    return graph


def one_insertion_point(size):
    """Its nodes are in reverse order, so it needs sorting."""
    graph = fastfx.Graph()
    x, w = graph.placeholder("x"), graph.get_attr("w")
    output = graph.output(None)
    with graph.inserting_after(w):
        for _ in range(size // 3):
            w = graph.call_function(operator.neg, (w,))
            graph.call_function(operator.sub, (x, w))
            x = graph.call_function(operator.sub, (x, w))
    output.args = (x,)
    return graph


SHAPES = [chain, many_users, many_inputs, one_insertion_point]

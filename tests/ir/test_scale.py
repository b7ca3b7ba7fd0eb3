import copy
import gc
import operator
import pickle
import threading
import tracemalloc

from fastfx import Graph
from tests.ir.test_graph import chain


def test_a_node_of_a_chain_weighs_at_most_500_bytes():
    size = 20_000
    tracemalloc.start()
    try:
        graph = chain(size)
        graph.lint()
        graph.find_nodes(op="call_function", target=operator.add)
        used, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert used / size <= 500


def test_copying_pickling_and_freeing_do_not_recurse():
    lengths = []

    def work():
        graph = chain(100_000)
        for each in (copy.deepcopy(graph), pickle.loads(pickle.dumps(graph))):
            lengths.append(len(each.nodes))
        # Erased nodes hold each other in a line with no cycle, so reference counts free them.
        graph = Graph()
        nodes = [graph.get_attr("w") for _ in range(200_000)]
        for node in nodes:
            graph.erase_node(node)
        first = nodes[0]
        del nodes, node, first, graph, each
        gc.collect()

    # Python 3.13 lets 10,000 deallocations nest before it defers one, and no more fit in this.
    earlier = threading.stack_size(4 << 20)
    try:
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    finally:
        threading.stack_size(earlier)
    assert lengths == [100_002] * 2

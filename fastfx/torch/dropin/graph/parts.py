"""The parts for torch.fx's Node and Graph, and for code generation."""

from fastfx.torch.fx import known
from fastfx.torch.upstream.originals import original
from fastfx.torch.upstream.part import Part, Patch, Unsupported


def _check_layout() -> None:
    from fastfx.torch.fx.host import layout_fault

    if fault := layout_fault():
        raise Unsupported(fault)


def _apply_node(patch: Patch) -> None:
    _check_layout()
    from torch.fx import Node

    from fastfx.torch.dropin.graph import node

    c_base = vars(Node.__mro__[1])
    for name in ("_prepend", "_remove_from_list"):
        original(f"torch.fx.node:Node.{name}").function = c_base[name]
    patch.method(Node, "_update_args_kwargs", node.update_args_kwargs)
    patch.method(Node, "_replace_input_with", node.swap_input_with)
    for name in ("users", "_input_nodes"):
        patch.attribute(Node, name, node.Map(c_base[name], name == "users"))
    patch.attribute(Node, "meta", node.Meta(c_base["meta"]))
    for name in ("args", "kwargs"):
        patch.attribute(Node, name, node.Arguments(getattr(Node, name), name == "args"))
    patch.property(Node, "all_input_nodes", getter=node.all_input_nodes)
    patch.method(Node, "__init__", node.init)
    patch.method(Node, "__setattr__", node.set_attribute)
    patch.method(Node, "__delattr__", node.delete_attribute)
    for name in ("prepend", "append", "replace_all_uses_with", "replace_input_with"):
        patch.method(Node, name, getattr(node, name))
    patch.on_undo(node.fill_nodes)
    node.allow_compact_nodes()


_GRAPH_METHODS = [
    *("create_node", "placeholder", "get_attr", "call_function", "call_method", "call_module"),
    *("output", "inserting_before", "inserting_after", "find_nodes", "erase_node", "lint"),
    *("eliminate_dead_code", "node_copy", "graph_copy"),
]


def _apply_graph(patch: Patch) -> None:
    from torch.fx.graph import Graph, _InsertPoint

    from fastfx.torch.dropin.graph import graph

    for name in _GRAPH_METHODS:
        patch.method(Graph, name, getattr(graph, name))
    patch.method(Graph, "__deepcopy__", graph.deepcopy)
    patch.method(Graph, "_target_to_str", graph.target_to_str)
    patch.method(_InsertPoint, "__enter__", graph.enter_insert_point)
    patch.method(_InsertPoint, "__exit__", graph.exit_insert_point)


def _apply_codegen(patch: Patch) -> None:
    _check_layout()
    from torch.fx import Graph

    from fastfx.torch.fx import codegen

    patch.method(Graph, "python_code", codegen.graph_python_code, compare_by=vars)


NODE = Part(
    "node",
    {
        "torch.fx.node": [
            *("Node.__init__", "Node.__setattr__", "Node.args", "Node.kwargs"),
            *("Node.prepend", "Node.append", "Node.all_input_nodes"),
            *("Node.replace_all_uses_with", "Node.replace_input_with", "_legal_ops"),
        ],
        "torch.fx.graph": [
            *("Graph.__init__", "Graph.owning_module", "Graph.nodes", "_node_list"),
            *("_Namespace.create_name", "_Namespace.associate_name_with_obj"),
            *("_name_regex", "_illegal_char_regex"),
            *(
                f"_FindNodesLookupTable.{name}"
                for name in ("__init__", "_key", "__contains__", "insert", "remove", "find_nodes")
            ),
        ],
        "torch.fx.immutable_collections": ["immutable_list", "immutable_dict"],
    },
    _apply_node,
)
GRAPH = Part(
    "graph",
    {
        "torch.fx.graph": [
            *(f"Graph.{name}" for name in (*_GRAPH_METHODS, "__deepcopy__", "_target_to_str")),
            *("_InsertPoint", "_legal_ops", "_is_magic", "_snake_case", "_snake_case_sub"),
        ],
        "torch.fx.node": ["Node.is_impure"],
        "torch._library.utils": ["is_impure"],
    },
    _apply_graph,
    needs=["node"],
)
CODEGEN = Part("codegen", known.CODEGEN, _apply_codegen)
PARTS = [NODE, GRAPH, CODEGEN]

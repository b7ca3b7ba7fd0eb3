"""Interpreter's loop, which export and AOTAutograd retrace every graph through."""

from fastfx.torch.upstream.part import Part, Patch


def _apply(patch: Patch) -> None:
    from torch.fx import Interpreter

    from fastfx.torch.dropin.interpreter import interpreter

    patch.method(Interpreter, "__init__", interpreter.init)
    patch.method(Interpreter, "run", interpreter.run)
    patch.method(Interpreter, "run_node", interpreter.run_node)


def _apply_to_provenance(patch: Patch) -> None:
    from torch.fx.traceback import NodeSource

    from fastfx.torch.dropin.interpreter import provenance

    patch.method(NodeSource, "__init__", provenance.init)
    patch.attribute(NodeSource, "__deepcopy__", provenance.deepcopy)


PARTS = [
    Part(
        "interpreter",
        {
            "torch.fx.interpreter": [
                "Interpreter.__init__",
                "Interpreter.run",
                "Interpreter.run_node",
                "Interpreter.call_function",
                "Interpreter._set_current_node",
                "Interpreter.fetch_args_kwargs_from_env",
                "Interpreter.map_nodes_to_values",
            ],
            "torch.fx.traceback": ["set_current_meta"],
            "torch.fx.node": ["map_arg", "Node.all_input_nodes"],
        },
        _apply,
    ),
    Part(
        "provenance",
        {"torch.fx.traceback": ["NodeSource", "NodeSource.__init__"]},
        _apply_to_provenance,
    ),
]

"""Symbolic sizes, on which a trace with dynamic shapes does a hundred operations for each node."""

from fastfx.torch.upstream.originals import original
from fastfx.torch.upstream.part import Part, Patch, Unsupported

_NODE_METHODS = (
    *("maybe_as_int", "wrap_int", "wrap_bool"),
    *("guard_bool", "expect_true", "guard_or_false", "guard_or_true"),
)
_OPERATIONS = (
    *("add", "sub", "mul", "mod", "int_floordiv", "sym_max", "sym_min"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and_", "or_"),
)


def _require_generated(cls: type, name: str) -> None:
    """Refuse a patched method among those that sym_node.py generates, which have no `def`."""
    from torch.fx.experimental import sym_node

    if getattr(vars(cls)[name], "__globals__", None) is not vars(sym_node):
        raise Unsupported(f"{cls.__name__}.{name} has been patched by other code")


def _apply(patch: Patch) -> None:
    from torch import SymBool, SymInt
    from torch.fx import Node
    from torch.fx.experimental.sym_node import SymNode
    from torch.fx.experimental.symbolic_shapes import is_accessor_node

    from fastfx.torch.dropin.symbolic import arithmetic, nodes, terms, tracking

    arithmetic.configure(patch.verify)
    patch.on_undo(terms.forget)
    patch.property(SymNode, "expr", nodes.expr)
    patch.method(Node, "is_impure", tracking.is_impure, compare_by=bool)
    patch.function(is_accessor_node, tracking.is_accessor_node, compare_by=bool)
    for name in _NODE_METHODS:
        patch.method(SymNode, name, getattr(nodes, name))
    for operation in arithmetic.operations():
        _require_generated(SymNode, f"_{operation.name}")
        patch.method(SymNode, operation.name, arithmetic.node_method(operation))
        cls = SymInt if operation.operand_type is int else SymBool
        for reflected in (False, True):
            name = f"__{'r' * reflected}{operation.special}__"
            if name in vars(cls):
                _require_generated(cls, name)
                stock = original(f"torch:{cls.__name__}.{name}")
                patch.method(cls, name, arithmetic.special_method(operation, stock, reflected))


PARTS = [
    Part(
        "symbolic sizes",
        {
            "torch.fx.experimental.sym_node": [
                *(f"SymNode.{name}" for name in (*_NODE_METHODS, *_OPERATIONS)),
                "SymNode.__init__",
                "SymNode.expr",
                "SymNode.hint",
                "SymNode.evaluate",
                "to_node",
                "wrap_node",
                "_make_node_magic",
                "_make_user_magic",
                "_optimized_add",
            ],
            "torch.fx.experimental.symbolic_shapes": ["_guard_or", "is_accessor_node"],
            "torch.fx.experimental.proxy_tensor": [
                "get_proxy_mode",
                "handle_sym_dispatch",
                "ProxyTorchDispatchMode.__sym_dispatch__",
                "_sym_register",
                "_compute_proxy",
                "_SymNodeDict",
                "set_meta",
                "set_proxy_slot",
                "thunkify",
            ],
            "torch.fx.node": ["Node.is_impure"],
            "torch._library.utils": ["is_impure"],
            "torch._ops": ["_ModeStackStateForPreDispatch"],
            "torch.utils._thunk": ["Thunk"],
        },
        _apply,
    ),
]

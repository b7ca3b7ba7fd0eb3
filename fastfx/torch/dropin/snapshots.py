"""Read a module's graph for a pass that leaves anything malformed to PyTorch."""

from torch.fx import GraphModule

from fastfx.passes.users import Users


def snapshot(module: GraphModule) -> Users | None:
    """None if it has no graph that can be read, or if an edge leads out of its graph."""
    try:
        users = Users(module.graph)
    except Exception:
        return None
    return users if users.closed else None

"""Read a module's graph for a pass that leaves anything malformed to PyTorch."""

from torch.fx import GraphModule

from fastfx.analysis.users import Users


def snapshot(module: GraphModule) -> Users | None:
    """Return a module's users, or None if its graph is unreadable or an edge leads out of it."""
    try:
        users = Users(module.graph)
    except Exception:
        return None
    return users if users.closed else None

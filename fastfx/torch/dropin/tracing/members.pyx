"""The name under which a module holds a tensor, which a tracer asks for each weight that it meets.

PyTorch makes a name for every tensor before the one that it wants. This walks the modules in the
same order and names only the one. It keeps no index, because the traced code may edit the module.
"""

from fastfx.ir.layout cimport own_attributes
from fastfx.torch.upstream.originals cimport Guard

cdef enum:
    DEEPEST_MODULE = 200

cdef Guard PLAIN_ROOT = Guard(
    "torch.nn.modules.module:Module.named_parameters",
    "torch.nn.modules.module:Module.named_buffers",
    "torch.nn.modules.module:Module._named_members",
)
cdef Guard PLAIN_CHILDREN = Guard("torch.nn.modules.module:Module.named_modules")
cdef object UNCERTAIN = object()


cdef parameter_name(root, tensor):
    """The first name in `root.named_parameters()`; None if there is none, or if in doubt."""
    return name_in(root, tensor, "_parameters")


cdef buffer_name(root, tensor):
    """The first name in `root.named_buffers()`; None if there is none, or if in doubt."""
    return name_in(root, tensor, "_buffers")


cdef name_in(root, tensor, str table):
    if not PLAIN_ROOT.holds(root):
        return None
    name = search(root, tensor, table, set(), 0)
    return None if name is UNCERTAIN else name


cdef search(module, tensor, str table, set visited, int depth):
    if depth > DEEPEST_MODULE or not PLAIN_CHILDREN.holds(module):
        return UNCERTAIN
    cdef dict fields = own_attributes(module) or {}
    members, children = fields.get(table), fields.get("_modules")
    if not isinstance(members, dict) or not isinstance(children, dict):
        return UNCERTAIN
    for name, member in members.items():
        if member is tensor:
            return name
    if not children or module in visited:
        return None
    visited.add(module)
    for name, child in children.items():
        if child is None:
            continue
        below = search(child, tensor, table, visited, depth + 1)
        if below is not None:
            return UNCERTAIN if below is UNCERTAIN or not name else f"{name}.{below}"
    return None

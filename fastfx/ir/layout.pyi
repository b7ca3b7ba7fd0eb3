from typing import final

from typing_extensions import disjoint_base

OPS: tuple[str, ...]
FIELDS: tuple[str, ...]

class Unusual(Exception): ...

@disjoint_base
class NodeBase: ...

@final
class Unmade: ...

@disjoint_base
class Host: ...

@disjoint_base
class GraphState: ...

__pyx_capi__: dict[str, object]

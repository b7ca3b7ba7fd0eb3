from typing_extensions import disjoint_base

@disjoint_base
class Matcher: ...

__pyx_capi__: dict[str, object]

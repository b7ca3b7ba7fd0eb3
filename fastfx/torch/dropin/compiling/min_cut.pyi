from typing import Any, final

@final
class Network: ...

def minimum_cut(
    graph: Any, source: Any, sink: Any
) -> tuple[int, tuple[set[Any], set[Any]]] | None: ...

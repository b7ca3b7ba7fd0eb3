from collections.abc import Callable
from typing import Any

from torch import fx

# Each has the signature of the PyTorch method that it replaces.
graph_python_code: Callable[..., Any]

def python_code(graph: fx.Graph, root_module: str) -> fx.graph.PythonCode: ...

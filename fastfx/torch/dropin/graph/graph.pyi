from collections.abc import Callable
from typing import Any

# Each has the signature of the PyTorch method that it replaces.
create_node: Callable[..., Any]
call_function: Callable[..., Any]
call_method: Callable[..., Any]
call_module: Callable[..., Any]
get_attr: Callable[..., Any]
placeholder: Callable[..., Any]
output: Callable[..., Any]
target_to_str: Callable[..., Any]
enter_insert_point: Callable[..., Any]
exit_insert_point: Callable[..., Any]
inserting_before: Callable[..., Any]
inserting_after: Callable[..., Any]
find_nodes: Callable[..., Any]
erase_node: Callable[..., Any]
lint: Callable[..., Any]
eliminate_dead_code: Callable[..., Any]
node_copy: Callable[..., Any]
graph_copy: Callable[..., Any]
deepcopy: Callable[..., Any]

from collections.abc import Callable
from typing import Any, final

# Each has the signature of the PyTorch method that it replaces.
init: Callable[..., Any]
delete_attribute: Callable[..., Any]
set_attribute: Callable[..., Any]
update_args_kwargs: Callable[..., Any]
swap_input_with: Callable[..., Any]
prepend: Callable[..., Any]
append: Callable[..., Any]
all_input_nodes: Callable[..., Any]
replace_all_uses_with: Callable[..., Any]
replace_input_with: Callable[..., Any]

@final
class Arguments:
    def __new__(cls, hidden: Any, positional: bool) -> Arguments: ...

@final
class Map:
    def __new__(cls, hidden: Any, of_users: bool) -> Map: ...

@final
class Meta:
    def __new__(cls, hidden: Any) -> Meta: ...

def allow_compact_nodes() -> None: ...
def fill_nodes() -> None: ...

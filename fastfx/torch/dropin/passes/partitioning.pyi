from collections.abc import Iterable
from typing import Any

from fastfx.analysis.users import Users

class ContestedItemError(RuntimeError): ...

def propose(
    users: Users, supported: bytes, is_item: bytes, horizontal: bool
) -> dict[int, dict[Any, int | None]]: ...
def can_fuse(users: Users, partitions: Iterable[Iterable[Any]]) -> bool: ...

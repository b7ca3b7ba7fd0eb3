from typing import final

SIZE_LIMIT: int

@final
class Frontier: ...

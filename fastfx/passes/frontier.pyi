from typing import final

@final
class Frontier: ...

from typing import final

@final
class Ints:
    def __new__(cls, size: int = 0, value: int = 0) -> Ints: ...

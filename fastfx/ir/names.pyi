from typing import final

@final
class Stem: ...

from typing import final

@final
class Rule: ...

@final
class Effects: ...

from typing import final

from fastfx.passes.dialect import ALL as ALL

@final
class Rule: ...

@final
class Effects: ...

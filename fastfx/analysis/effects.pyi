from typing import final

from fastfx.analysis.dialect import ALL as ALL

@final
class EffectBits: ...

@final
class Effects: ...

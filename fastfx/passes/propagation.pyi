from typing import final

from fastfx.passes.dialect import NOT_CONSTANT as NOT_CONSTANT

@final
class Propagation: ...

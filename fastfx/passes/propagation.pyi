from typing import final

@final
class Propagation: ...

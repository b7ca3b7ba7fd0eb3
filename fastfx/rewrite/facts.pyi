from typing import final

@final
class Kind: ...

@final
class Facts: ...

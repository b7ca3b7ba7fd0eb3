from typing import final

@final
class Step: ...

@final
class Plan: ...

from typing import final

@final
class Inputs: ...

from typing import final

@final
class Text: ...

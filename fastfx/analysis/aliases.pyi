from typing import final

@final
class AliasSets: ...

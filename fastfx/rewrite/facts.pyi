from typing import Any, final

from fastfx.rewrite.language import Language

@final
class Kind: ...

@final
class Facts: ...

def survey(graph: Any, language: Language) -> tuple[set[Any], set[Any]]: ...

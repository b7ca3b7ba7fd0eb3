"""Find and fingerprint the definitions in a Python file, without parsing or importing it.

Bytecode and syntax trees change with the Python version, and parsing is slow, so this works on
the text, less its docstrings, comments and blank lines.
"""

import hashlib
import re
from dataclasses import dataclass, field
from pathlib import Path

ABSENT = "absent"

_STRING_OR_COMMENT = re.compile(
    r"""
      \#[^\n]*
    | "{3} [^"\\]* (?: (?: \\. | "(?!"") ) [^"\\]* )* "{3}
    | '{3} [^'\\]* (?: (?: \\. | '(?!'') ) [^'\\]* )* '{3}
    | " [^"\\\n]* (?: \\. [^"\\\n]* )* "
    | ' [^'\\\n]* (?: \\. [^'\\\n]* )* '
    """,
    re.VERBOSE | re.DOTALL,
)
_DOCSTRING = re.compile(r'''^ *r?""".*"""$''')
_HEADER = re.compile(r"(class|def) (\w+)|(\w+)(?:\[\w+\]|: .*?)? = ")


@dataclass
class Definition:
    """A function, class or module-level assignment. A property's getter and setter are one."""

    kind: str
    numbers: set[int] = field(default_factory=set)
    lines: list[str] = field(default_factory=list)

    @property
    def digest(self) -> str:
        return hashlib.sha256("\n".join(self.lines).encode()).hexdigest()[:16]


def _flatten(match: re.Match[str]) -> str:
    """Drop a comment, or put a string on one line while later lines keep their numbers."""
    text = match[0]
    return "" if text[0] == "#" else text.replace("\n", "\\n") + "\n" * text.count("\n")


def outline(path: Path | str) -> dict[str, Definition]:
    """The definitions in a file, by qualified name. Those inside functions are part of them."""
    source = _STRING_OR_COMMENT.sub(_flatten, Path(path).read_text(encoding="utf-8"))
    found: dict[str, Definition] = {}
    enclosing: list[tuple[int, str]] = []
    decorators = Definition("decorators")
    for number, line in enumerate(source.split("\n"), 1):
        code = line.strip()
        if not code or (code[-1] == '"' and _DOCSTRING.match(code) and _opens(found, enclosing)):
            continue
        line = line.rstrip()
        indent = len(line) - len(code)
        while enclosing and indent <= enclosing[-1][0] and code[0] not in ")]}":
            enclosing.pop()
        if not enclosing or found[enclosing[-1][1]].kind == "class":
            header = _HEADER.match(code)
            if header and (header[1] or indent == 0):
                outer = enclosing[-1][1] + "." if enclosing else ""
                name = outer + (header[2] or header[3])
                definition = found.setdefault(name, Definition(header[1] or "assignment"))
                definition.numbers |= decorators.numbers
                definition.lines += decorators.lines
                decorators = Definition("decorators")
                enclosing.append((indent, name))
            elif code[0] == "@" or decorators.lines:
                decorators.numbers.add(number)
                decorators.lines.append(line)
        for _, name in enclosing:
            found[name].numbers.add(number)
            found[name].lines.append(line)
    return found


def _opens(found: dict[str, Definition], enclosing: list[tuple[int, str]]) -> bool:
    """Whether the next line is the first of a block, where a string is a docstring."""
    return bool(enclosing) and found[enclosing[-1][1]].lines[-1].endswith(":")


def digest(definitions: dict[str, Definition], qualname: str) -> str:
    """The fingerprint of one definition. That a release lacks it is a fingerprint too."""
    return definitions[qualname].digest if qualname in definitions else ABSENT

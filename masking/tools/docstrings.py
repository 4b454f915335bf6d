"""Splitting a docstring into the tool's description and each argument's description."""

import re

import docstring_parser
from docstring_parser import DocstringParam, DocstringStyle

_ARGUMENTS = r"(?:(?:Keyword|Other) )?(?:Args|Arguments|Parameters|Params)|Kwargs|Attributes"
_RESULTS = r"Returns?|Yields?|Raises?|Exceptions|Except"
_TITLE = rf"^(?:(?P<arguments>{_ARGUMENTS})|{_RESULTS})"
_INDENTED = r"(?:\n(?:[ \t].*|(?=\n)))*"
# Prose that ends a NumPy section: unindented, after an empty line, and unlike `city : str`.
_PROSE = r"\n\n(?![\w*, ]+ :)\S+ .*(?!.*\n[ \t]+\S)"
_FIELD = r"(?:(?P<arguments>param(?:eter)?|arg(?:ument)?|key(?:word)?|attribute|[ic]?var)|"
_FIELD += r"r?type|vartype|returns?|yields?|raises?|except(?:ion)?)\b[^:\n]*:.*"

# Each style's sections about arguments and results, and the title under which they are parsed.
_SECTIONS = [
    (DocstringStyle.GOOGLE, "Args:", rf"{_TITLE}:[ \t]*(?P<body>(?=\n+[ \t]){_INDENTED})"),
    (
        DocstringStyle.NUMPYDOC,
        "Parameters\n----------",
        rf"{_TITLE}[ \t]*\n-{{3,}}[ \t]*(?P<body>(?:(?!{_PROSE})\n(?!.+\n---).*)*)",
    ),
    (DocstringStyle.REST, "\n", rf"(?P<body>^:{_FIELD}(?:\n[^:\s].*|\n+[ \t].*)*)"),
    (DocstringStyle.EPYDOC, "\n", rf"(?P<body>^@{_FIELD}(?:\n[^@\s].*|\n+[ \t].*)*)"),
]


def read_docstring(text: str) -> tuple[str, dict[str, str]]:
    """The description, and each argument's text by its name.

    The description is all that is left without the sections on arguments, results and exceptions.
    So a warning or an example stays, and so does a section that can't be parsed. If nothing else
    is left, the sections on results and exceptions stay too.
    """
    arguments: dict[str, str] = {}
    results = []
    for style, title, pattern in _SECTIONS:
        for section in re.finditer(pattern, text, re.MULTILINE):
            entries = _entries(title + section["body"], style) if section["arguments"] else {}
            if entries is not None:
                arguments |= entries
                is_type = re.match(r"[:@]\w*type", section[0])
                results += [] if section["arguments"] or is_type else [section[0]]
                text = text.replace(section[0], "", 1)
    return re.sub(r"\n{3,}", "\n\n", text.strip() or "\n".join(results)).strip(), arguments


def _entries(section: str, style: DocstringStyle) -> dict[str, str] | None:
    try:
        entries = docstring_parser.parse(f"\n{section}", style).params
    except docstring_parser.ParseError:
        return None
    # NumPy's style describes several at once, as in `x, y : int`.
    named = {_bare(name): _text(e) for e in entries for name in e.arg_name.split(", ")}
    return named or None


def _bare(name: str) -> str:
    """A name without the bullet or the backticks of Markdown."""
    return re.sub(r"^[-*] ", "", name).strip("`")


def _text(entry: DocstringParam) -> str:
    """NumPy's style lists the allowed values in place of the type, as in `{'c', 'f'}`."""
    values = f"One of {entry.type_name}." if (entry.type_name or "").startswith("{") else ""
    return f"{entry.description or ''} {values}".strip()

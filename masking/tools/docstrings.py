"""A docstring, split into what it says of the tool and what it says of each argument."""

import re

import docstring_parser
from docstring_parser import DocstringStyle

_ARGUMENTS = r"(?:(?:Keyword|Other) )?(?:Args|Arguments|Parameters|Params)|Kwargs|Attributes"
_RESULTS = r"Returns?|Yields?|Raises?|Exceptions|Except"
_TITLE = rf"^(?:(?P<arguments>{_ARGUMENTS})|{_RESULTS})"
_INDENTED = r"(?:\n(?:[ \t].*|(?=\n)))*"
_FIELD = r"(?:(?P<arguments>param(?:eter)?|arg(?:ument)?|key(?:word)?|attribute|[ic]?var)|"
_FIELD += r"r?type|vartype|returns?|yields?|raises?|except(?:ion)?)\b[^:\n]*:.*"

# Each style's sections about arguments and results, and the title under which they are parsed.
_SECTIONS = [
    (DocstringStyle.GOOGLE, "Args:", rf"{_TITLE}:[ \t]*(?P<body>(?=\n+[ \t]){_INDENTED})"),
    (
        DocstringStyle.NUMPYDOC,
        "Parameters\n----------",
        rf"{_TITLE}[ \t]*\n-{{3,}}[ \t]*(?P<body>(?:\n(?!.+\n---).*)*)",
    ),
    (DocstringStyle.REST, "\n", rf"(?P<body>^:{_FIELD}(?:\n[^:\s].*|\n+[ \t].*)*)"),
    (DocstringStyle.EPYDOC, "\n", rf"(?P<body>^@{_FIELD}(?:\n[^@\s].*|\n+[ \t].*)*)"),
]


def read_docstring(text: str) -> tuple[str, dict[str, str]]:
    """The description, and each argument's text by its name.

    The description is all that is left without the sections on arguments, results and exceptions.
    So a warning or an example stays, and so does a section that can't be parsed.
    """
    arguments: dict[str, str] = {}
    for style, title, pattern in _SECTIONS:
        for section in re.finditer(pattern, text, re.MULTILINE):
            entries = _entries(title + section["body"], style) if section["arguments"] else {}
            if entries is not None:
                arguments |= entries
                text = text.replace(section[0], "", 1)
    return re.sub(r"\n{3,}", "\n\n", text).strip(), arguments


def _entries(section: str, style: DocstringStyle) -> dict[str, str] | None:
    try:
        entries = docstring_parser.parse(f"\n{section}", style).params
    except docstring_parser.ParseError:
        return None
    # NumPy's style describes several at once, as in `x, y : int`.
    named = {name: e.description or "" for e in entries for name in e.arg_name.split(", ")}
    return named or None

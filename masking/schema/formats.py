"""The string formats that are asserted. The mask and validation share each definition."""

from masking.schema.patterns import Pattern, pattern

_HEX = "[0-9A-Fa-f]"

# RFC 3339, less year 0 and leap seconds, which most date libraries refuse.
_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"  # noqa: E501
DATE = rf"(?:{_YEAR}-{_DAY}|(?:\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_MINUTE = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(?:\.\d{{1,24}})?(?:[Zz]|[+-]{_MINUTE})"
_N = r"\d{1,20}"
_HOURS = f"T(?:{_N}H(?:{_N}M)?(?:{_N}S)?|{_N}M(?:{_N}S)?|{_N}S)"
_DAYS = f"(?:{_N}Y(?:{_N}M)?(?:{_N}D)?|{_N}M(?:{_N}D)?|{_N}D)"

_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_H16 = _HEX + "{1,4}"
_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
_POINTER = "(?:/(?:[^/~]|~[01])*)*"
_ESCAPED = f"%{_HEX}{_HEX}"
_WIDE = r"\xA0-\uD7FF\uF900-\uFDCF\uFDF0-\uFFEF\u{10000}-\u{1FFFD}\u{20000}-\u{2FFFD}"


def _ipv6() -> str:
    """RFC 3986: eight groups, or fewer around `::`, of which the last two may be an IPv4."""

    def ending(groups: int) -> str:
        if groups < 2:
            return _H16 * groups
        return f"(?:{_H16}:){{{groups - 2}}}(?:{_H16}:{_H16}|{_IPV4})"

    def opening(most: int) -> str:
        return f"(?:{_H16}(?::{_H16}){{0,{most - 1}}})?" if most else ""

    return "|".join([ending(8), *(f"{opening(7 - n)}::{ending(n)}" for n in range(8))])


def _uri(*, relative: bool, letters: str = "") -> str:
    """RFC 3986, or RFC 3987 with more `letters`."""

    def one(more: str) -> str:
        return rf"(?:[\w.~!$&'()*+,;={letters}{more}-]|{_ESCAPED})"

    authority = rf"//(?:{one(':')}*@)?(?:\[(?:{_ipv6()})\]|{one('')}*)(?::\d*)?"
    tail = f"(?:/{one(':@/')}*)?"
    start = "[A-Za-z][A-Za-z0-9+.-]*:"
    paths = [f"(?:{start}){'?' * relative}(?:{authority}{tail}|/?|/{one(':@')}+{tail})"]
    paths += [f"{start}{one(':@')}+{tail}", *([f"{one('@')}+{tail}"] if relative else [])]
    return rf"(?:{'|'.join(paths)})(?:\?{one(':@/?')}*)?(?:#{one(':@/?')}*)?"


def _email(letters: str = "") -> str:
    """RFC 5321, without its limits on length."""
    atom, end = _ATOM.replace("[", f"[{letters}"), f"[A-Za-z0-9{letters}]"
    label = f"{end}+(?:-+{end}+)*"
    local = rf'{atom}(?:\.{atom})*|"(?:[ !#-\[\]-~]|\\[ -~])*"'
    return rf"(?:{local})@(?:{label}(?:\.{label})*|\[(?:{_IPV4}|IPv6:(?:{_ipv6()}))\])"


def _template() -> str:
    """RFC 6570."""
    name = rf"(?:\w|{_ESCAPED})(?:\.?(?:\w|{_ESCAPED}))*(?:\*|:[1-9]\d{{0,2}})?"
    return rf"(?:[!#$&(-;=?-\[\]_a-z~{_WIDE}]|{_ESCAPED}|\{{[+#./;?&]?{name}(?:,{name})*\}})*"


_SOURCES = {
    "date": DATE,
    "time": _TIME,
    "date-time": f"{DATE}[Tt]{_TIME}",
    "duration": f"P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|{_N}W)",
    "email": _email(),
    "idn-email": _email(_WIDE),
    "hostname": rf"(?=.{{1,253}}$){_LABEL}(?:\.{_LABEL})*\.?",
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": _uri(relative=False),
    "uri-reference": _uri(relative=True),
    "iri": _uri(relative=False, letters=_WIDE),
    "iri-reference": _uri(relative=True, letters=_WIDE),
    "uri-template": _template(),
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(?:0|[1-9][0-9]?)(?:#|{_POINTER})",
}
IRREGULAR = ("regex", "idn-hostname")
"""Formats that no pattern describes, which are only validated."""


def format_pattern(name: str) -> Pattern | None:
    """The pattern that defines a format, if one does."""
    return pattern(f"^(?:{_SOURCES[name]})$") if name in _SOURCES else None


def conforms(text: str, name: str) -> bool:
    """Whether `text` has the format. An unknown format is only an annotation."""
    try:
        if name == "regex":
            Pattern(text)
        elif name == "idn-hostname":
            return conforms(text.encode("idna").decode(), "hostname")
    except ValueError:
        return False
    defined = format_pattern(name)
    return defined is None or defined.search(text)

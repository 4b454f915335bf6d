"""The one valid reading of a whole call: which tool it means, and with which arguments."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from masking.repair import names, values
from masking.repair.lenient import MISSING, Open, OpenObject, Unreadable
from masking.repair.stated import Stated
from masking.repair.values import ABSENT, NoReading, Undecided
from masking.schema.shapes import Node, Object
from masking.tools.catalog import Catalog

_NO_ARGUMENTS = ("id", "type", "description", "required")  # Models copy these from definitions.


class Attempt(NamedTuple):
    """A call or an answer as far as it was written, read leniently."""

    name: Any
    """`MISSING` in an answer."""
    value: Any
    """The arguments, or the answer."""
    is_waiting: bool = False
    """Whether its last bytes may be markup, so that `value` lags behind."""
    is_broken: bool = False
    """Whether it has left its format, so that no more of it can be read."""
    is_quoted: bool = False
    """Whether the arguments stand inside a string, so that the mask has all of them rewritten."""

    @property
    def is_over(self) -> bool:
        return self.is_broken or not (self.value is MISSING or isinstance(self.value, Open))


def arguments_in(members: dict[str, Any], keys: Collection[str], *, goes_on: bool) -> Any:
    """The arguments of a call that is one object, given its members but for the name.

    A model may write them beside the name, or close their object before the last of them.

    Args:
        keys: those under which the arguments may stand.
        goes_on: whether something follows the last closing bracket.
    """
    key = next((key for key in members if key in keys), None)
    beside = {k: v for k, v in members.items() if k != key and k not in _NO_ARGUMENTS}
    if key is None or type(members[key]) is not dict:
        return members if key is None or beside else members[key]
    if not beside.keys().isdisjoint(members[key]):
        raise Unreadable
    return (OpenObject if goes_on and isinstance(members, Open) else dict)(members[key] | beside)


def reading(
    attempt: Attempt,
    catalog: Catalog,
    allowed: Collection[str],
    narrow: Mapping[str, Any],
    request: str,
) -> Attempt:
    """The call that an attempt means, to one of the `allowed` tools and with `narrow`'s orders."""
    if attempt.name is MISSING or isinstance(attempt.name, Open):
        raise NoReading if attempt.is_over else Undecided
    name = _tool(attempt.name, catalog)
    if name is None or name not in allowed:
        raise NoReading
    # Its own schema: `narrow` lists things that exist, whose spelling is their meaning.
    root = catalog.root(name, {})
    arguments = _with_orders(attempt, root, narrow.get(name, {}))
    is_draft = attempt.is_quoted and request and isinstance(arguments, dict)
    try:
        return Attempt(name, values.reading(arguments, [root], request="" if is_draft else request))
    except NoReading:
        if not is_draft:
            raise
        if isinstance(arguments, Open):
            raise Undecided from None
        return Attempt(name, _gist(arguments, root, request))


def _gist(draft: dict[str, Any], root: Node, request: str) -> OpenObject:
    """What the mask's rewrite owes to invalid arguments that stood inside a string.

    The model chooses each value afresh there, and is heard again wherever it is overruled. But it
    must keep the draft's flags, bend none of its invalid values, and invent no required one.
    """
    shapes = [shape for shape in root.shapes if isinstance(shape, Object)]
    required = frozenset.intersection(*(shape.required for shape in shapes)) if shapes else ()
    gist = OpenObject({key: Stated(request) for key in required if key not in draft})
    for key, written in draft.items():
        try:
            if isinstance(value := values.reading(written, root.at(key)), bool):
                gist[key] = value
        except NoReading:
            if isinstance(values.nearest(written, []), bool):
                raise
            gist[key] = ABSENT
    return gist


def nearest(attempt: Attempt, catalog: Catalog, narrow: Mapping[str, Any]) -> tuple[Any, Any]:
    """The name and the arguments as plain JSON, valid or not, with their spelling repaired."""
    if attempt.name is MISSING:
        return None, {}
    name = _tool(attempt.name, catalog) or attempt.name
    root = catalog.root(str(name), {})
    arguments = _with_orders(attempt, root, narrow.get(str(name), {}))
    return name, {} if arguments is MISSING else values.nearest(arguments, [root])


def _tool(written: Any, catalog: Catalog) -> str | None:
    """A model may leave out the prefix that `load_tools` gave a name."""
    if not isinstance(written, str):
        return None
    if name := names.meant(written, catalog.names):
        return name
    unprefixed = [tool.name for tool in catalog.tools if tool.original_name == written]
    return unprefixed[0] if len(unprefixed) == 1 else None


def _with_orders(attempt: Attempt, root: Node, narrow: Mapping[str, Any]) -> Any:
    arguments = values.unquoted(attempt.value)
    if values.is_nothing(arguments):
        arguments = {}
    if isinstance(arguments, dict) and not isinstance(arguments, OpenObject):
        required = {key for s in root.shapes if isinstance(s, Object) for key in s.required}
        consts = (key for key in required & narrow.keys() if values.is_const(narrow[key]))
        arguments = dict.fromkeys(consts) | arguments
    return values.ordered(arguments, {"properties": narrow})

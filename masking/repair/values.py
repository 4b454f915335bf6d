"""The one valid reading of a value that was read leniently, finished or not."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

from masking.repair import lenient, names, scalars
from masking.repair.lenient import MISSING, Bare, Open, OpenArray, OpenObject, OpenString
from masking.repair.stated import Stated
from masking.schema import regular
from masking.schema.keywords import TYPES
from masking.schema.shapes import Array, Choices, Node, Number, Object, Shape, String, identity
from masking.schema.validation import fits

_WORDS = {"true": True, "false": False, **dict.fromkeys(("null", "none", "nil", "undefined"))}
_PLAIN_TEXT = re.compile(r"[ _./:@-]*[^\W_][\w ./:@-]*")
ABSENT = object()
"""In an open object, in place of the value of a key that must be left out."""


class NoReading(Exception):
    """The value has no valid reading, or more than one."""


class Undecided(NoReading):
    """An unfinished value has no reading so far, and may have one when it is finished."""


class Echo(NoReading):
    """In place of a value stands a copy of its schema, as weak models write. It means nothing."""


def reading(value: Any, nodes: list[Node], *, answer: bool = False, request: str = "") -> Any:
    """The valid value that `value` spells. What is open in it stays open.

    Args:
        answer: it is a reply, whose keys and enums are the caller's order. There, the reading of
            whatever the model wanted is `MISSING`.
        request: what the user said. With it, a required value that is left out reads as `Stated`.
    """
    try:
        stated = cache(lambda: Stated.besides(value, request) if request else None)
        return _Reader(answer, stated).value(value, nodes)
    except (RecursionError, TimeoutError):
        raise NoReading from None


def covers(wish: Any, written: Any) -> bool:
    """Whether one reading says all that another does, and no more where that one is finished."""
    if wish is ABSENT or written is ABSENT:
        return wish is written
    if wish is MISSING:
        return True
    if isinstance(wish, Stated):
        return wish == written or (not isinstance(written, Open) and wish.admits(written))
    if not isinstance(wish, Open) and isinstance(written, Open):
        return False
    if isinstance(wish, dict) and isinstance(written, dict):
        same_keys = isinstance(wish, Open) or wish.keys() == written.keys()
        return same_keys and all(covers(wish[key], written.get(key, ABSENT)) for key in wish)
    if isinstance(wish, list) and isinstance(written, list):
        enough = len(wish) <= len(written) if isinstance(wish, Open) else len(wish) == len(written)
        return enough and all(map(covers, wish, written))
    if isinstance(wish, OpenString):
        return isinstance(written, str) and written.startswith(wish)
    return not isinstance(written, dict | list) and identity(wish) == identity(written)


def ordered(value: Any, schema: Any) -> Any:
    """`value` with each `const` of a schema in place of what the model wanted there."""
    if is_const(schema):
        return schema["const"]
    if not isinstance(schema, Mapping):
        return value
    if isinstance(value, dict):
        inner = schema.get("properties", {})
        return type(value)({key: ordered(each, inner.get(key)) for key, each in value.items()})
    if isinstance(value, list):
        return type(value)(ordered(each, schema.get("items")) for each in value)
    return value


def is_const(schema: Any) -> bool:
    return isinstance(schema, Mapping) and "const" in schema


def is_nothing(value: Any) -> bool:
    """Whether it is how a model says that it has no value."""
    if isinstance(value, Open):
        return False
    return value in ("", None, [], {}) or (isinstance(value, Bare) and _literal(value) is None)


def without_nothing(value: Any) -> Any:
    """`value` without the members of its open objects that say nothing."""
    if isinstance(value, OpenObject):
        return OpenObject({k: without_nothing(v) for k, v in value.items() if not is_nothing(v)})
    return OpenArray(map(without_nothing, value)) if isinstance(value, OpenArray) else value


def nearest(value: Any, nodes: list[Node]) -> Any:
    """`value` as plain JSON, repaired where it can be, so that a validator names the real fault."""
    with suppress(NoReading):
        value = reading(value, nodes)
    below = Node([shape for node in nodes for shape in node.shapes])
    if isinstance(value, dict):
        return {key: nearest(each, below.at(key)) for key, each in value.items()}
    if isinstance(value, list):
        return [nearest(each, below.at(index)) for index, each in enumerate(value)]
    if isinstance(value, Bare) and any(isinstance(s, Number) and s.integer for s in below.shapes):
        value = scalars.number(value, integer=True) or value
    return None if value is MISSING else _plain(value)


def unquoted(value: Any) -> Any:
    """The array or object that a string holds, or else the value itself."""
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
        with suppress(lenient.Unreadable):
            inner, rest = lenient.read(value, final=not isinstance(value, Open))
            return value if rest.strip() else inner
    return value


class _Reader:
    def __init__(self, answer: bool, stated: Callable[[], Stated | None]) -> None:
        self._answer, self._stated = answer, stated
        self._is_whole = not answer
        # Unions would else read a deep value once for each path through their branches.
        self._known: dict[tuple[int, int], tuple[Any, list[Any] | None]] = {}

    def value(self, value: Any, nodes: list[Node]) -> Any:
        shapes = [shape for node in nodes for shape in node.shapes]
        is_choice = shapes and all(isinstance(shape, Choices) for shape in shapes)
        if value is MISSING or (self._answer and is_choice):
            return MISSING
        if isinstance(value, dict) and not any(node.at("type") for node in nodes):
            _refuse_echo(value, may_be_object=any(isinstance(s, Object) for s in shapes))
        if not isinstance(value, Open | dict | list):
            plain = _literal(value) if isinstance(value, Bare) else value
            if not isinstance(plain, Bare) and _fits(nodes, plain) and not _is_whole_float(plain):
                return plain
        found = [self._readings(value, shape) for shape in _of_its_type(value, shapes)]
        readings = [each for some in found for each in some or ()]
        is_undecided = None in found or isinstance(value, OpenString)
        as_written = [each for each in readings if covers(_plain(value), each)]
        if as_written:
            return as_written[0]
        if readings and None not in found and _all_alike(readings):
            return readings[0]
        raise Undecided if is_undecided else NoReading

    def _readings(self, value: Any, shape: Shape) -> list[Any] | None:
        """What `value` can be as one shape. None if it has to be finished first."""
        key = id(value), id(shape)
        if key not in self._known:
            self._known[key] = value, []  # An array of arrays would else wrap it without end.
            try:
                self._known[key] = value, list(self._as(value, shape))
            except Echo:
                raise
            except NoReading as error:
                self._known[key] = value, None if isinstance(error, Undecided) else []
        return self._known[key][1]

    def _as(self, value: Any, shape: Shape) -> Iterator[Any]:
        if isinstance(shape, Array):
            yield self._array(unquoted(value), shape)
        elif isinstance(value, OpenArray):
            raise Undecided
        elif isinstance(value, list):
            yield from self._as(value[0], shape) if len(value) == 1 else ()
        elif isinstance(shape, Object):
            yield self._object(unquoted(value), shape)
        elif isinstance(value, OpenString):
            yield from [value] if _may_start(value, shape) else []
        elif not isinstance(value, dict):
            yield from _scalars(value, shape)

    def _array(self, value: Any, shape: Array) -> Any:
        if isinstance(value, Open) and not isinstance(value, list):
            raise Undecided
        if not isinstance(value, list):
            # Text with separators may be a list itself, and an empty one may be no item.
            if isinstance(value, str) and (is_nothing(value) or re.search("[,;\n]", value)):
                raise NoReading
            value = [value]
        items = type(value)(self.value(item, [shape.item(i)]) for i, item in enumerate(value))
        return self._checked(items, shape)

    def _object(self, value: Any, shape: Object) -> Any:
        if not isinstance(value, dict):
            raise NoReading
        members = type(value)()
        for written, each in value.items():
            key = written if shape.values(written) else _other_key(written, value, shape)
            if key is None and self._answer:
                return MISSING
            if key is None and isinstance(value, Open):
                raise Undecided  # Even if it says nothing, the mask may make another key of it.
            if key is None and is_nothing(each):
                continue
            if key is None or key in members:
                raise NoReading
            try:
                members[key] = self.value(each, shape.values(key))
            except NoReading:
                if key in shape.required or not _is_left_out(each, shape.values(key)):
                    raise
                if isinstance(value, Open):
                    raise Undecided from None
        for key in () if isinstance(value, Open) else shape.required - members.keys():
            try:
                members[key] = _implied(shape.values(key))
            except NoReading:
                if self._stated() is None:
                    raise
                members[key], self._is_whole = self._stated(), False
        return self._checked(members, shape)

    def _checked(self, value: Any, shape: Array | Object) -> Any:
        """While a value is yet to be chosen, only the number of members can be checked."""
        least = 0 if isinstance(value, Open) else shape.low
        whole = self._is_whole and not isinstance(value, Open)
        if not least <= len(value) <= shape.high or (whole and not _fits([Node([shape])], value)):
            raise NoReading
        return value


def _fits(nodes: list[Node], value: Any) -> bool:
    return fits(nodes, value)


def _of_its_type(value: Any, shapes: list[Shape]) -> list[Shape]:
    """A value whose type is allowed keeps it, or `"5000"` and `[5000]` would get past a maximum."""
    plain = _literal(value) if isinstance(value, Bare) else value
    kinds = ((dict, Object), (list, Array), (str, String), (int | float, Number))
    own = tuple(kind for types, kind in kinds if isinstance(plain, types))
    is_allowed = any(isinstance(shape, own) for shape in shapes)
    return [shape for shape in shapes if isinstance(shape, (*own, Choices)) or not is_allowed]


def _is_left_out(value: Any, nodes: list[Node]) -> bool:
    """Where a list or an object is asked for, an empty one is a value: no ids, and not all."""
    kind = Array if isinstance(value, list) else Object if isinstance(value, dict) else ()
    return is_nothing(value) and not any(isinstance(s, kind) for n in nodes for s in n.shapes)


def _other_key(written: str, members: dict[str, Any], shape: Object) -> str | None:
    """A key in another spelling, or a required one that is missing and has nearly this name."""
    key = names.shortened(written, shape.writable)
    is_missing = key in shape.required and key not in members
    return names.meant(written, shape.writable) or (key if is_missing else None)


def _refuse_echo(value: dict[str, Any], *, may_be_object: bool) -> None:
    kind = value.get("type") if next(iter(value), "type") == "type" else 0
    if isinstance(kind, str) and not isinstance(kind, Open) and kind in TYPES:
        raise Echo
    if isinstance(value, Open) and isinstance(kind, OpenString | None) and not may_be_object:
        raise Undecided


def _scalars(value: Any, shape: Choices | Number | String) -> Iterator[Any]:
    if not isinstance(value, str):  # An order, which is no text of the model's.
        yield from [value] if shape.admits(value) else []
        return
    text, literal = value.strip(), _literal(value.strip())
    # Without its quotes, only plain text is sure to be a string, and not an expression or a null.
    is_text = not isinstance(value, Bare) or (literal is not None and _PLAIN_TEXT.fullmatch(text))
    if isinstance(shape, Number):
        number = scalars.number(text, integer=shape.integer)
        yield from [number] if shape.admits(number) else []
    elif isinstance(shape, String):
        yield from scalars.strings(text, shape.language) if is_text else ()
    else:
        for choice in shape.values:
            if isinstance(choice, str):
                yield from [choice] if _folded(choice) == _folded(text) else []
            elif identity(choice) == identity(literal):
                yield choice


def _may_start(text: str, shape: Shape) -> bool:
    if isinstance(shape, Choices):
        return any(isinstance(each, str) and each.startswith(text) for each in shape.values)
    if not isinstance(shape, String) or len(text) > shape.high:
        return False
    return shape.content is regular.ANYTHING or not regular.is_empty(
        regular.trail(shape.content, text)[-1]
    )


def _implied(nodes: list[Node]) -> Any:
    """What a required key holds if it is left out: its only value, or else null."""
    only = Node([shape for node in nodes for shape in node.shapes]).scalars() or []
    if len(only) != 1 and not _fits(nodes, None):
        raise NoReading
    return only[0] if len(only) == 1 else None


def _literal(text: str) -> Any:
    """The number, boolean or null that a text spells, or else the text."""
    number = scalars.number(text, integer=False)
    return _WORDS.get(text.lower(), text) if number is None else number


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return type(value)({key: _plain(each) for key, each in value.items()})
    if isinstance(value, list):
        return type(value)(map(_plain, value))
    return _literal(value) if isinstance(value, Bare) else value


def _folded(text: str) -> str:
    """Without letter case, and without what joins two words."""
    return re.sub(r"(?<=[^\W\d_])[ _-](?=[^\W\d_])", "", text.casefold())


def _is_whole_float(value: Any) -> bool:
    return isinstance(value, float) and value.is_integer()


def _all_alike(readings: list[Any]) -> bool:
    return all(covers(readings[0], other) and covers(other, readings[0]) for other in readings[1:])

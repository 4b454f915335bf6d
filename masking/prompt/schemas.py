"""Shows a model all of a tool's schema, through a template that writes only a part of it.

Such a template goes through a schema by hand, and what it leaves out can depend on anything, even
on a length. So each schema is rendered once with a serial number in place of every name and value.
Those whose numbers don't come out go into a description, as JSON.
"""

import json
import re
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import count
from typing import Any, TypeAlias
from urllib.parse import unquote

from masking.formats.template import TemplateFailure

Json: TypeAlias = dict[str, Any]
_Route: TypeAlias = tuple[str, ...]

_SERIAL = re.compile(r"77\d{7}")
_FIRST_SERIAL = 770_000_000
_DEFINITIONS = ("$defs", "definitions")
_BOOKKEEPING = ("$schema", "$id", "$comment")
_MOST_INLINED = 2_000  # A few references can stand for millions of values.
_NESTED = {"anyOf": [{"properties": {"a": {"$ref": "#"}}}, {"minProperties": 1}]}


class SchemaShower:
    """Rewrites tools for one template.

    Args:
        render: gives a prompt that lists one function, or raises `TemplateFailure`.
        source: the template's.
    """

    def __init__(self, render: Callable[[Json], str], source: str) -> None:
        self._render = render
        # A template can take a property for one of the words that it looks for, such as "type".
        self._known_words = frozenset(re.findall(r"""["'](\w+)["']""", source))
        self._matters: dict[tuple[_Route, str], bool] = {}

    def shown(self, function: Json) -> Json:
        """`function` itself if the template writes all of it, and else a form of which it does."""
        if self._writes_json or not self._hidden(function)[0]:
            return function
        schema = _inlined(function["parameters"])
        hidden, described = self._hidden({**function, "parameters": schema})
        for name in described & hidden.get("properties", {}).keys():
            argument = _noting(schema["properties"][name], hidden["properties"].pop(name))
            schema = {**schema, "properties": {**schema["properties"], name: argument}}
        rest = {key: value for key, value in hidden.items() if key != "properties" or value}
        return _noting({**function, "parameters": schema}, rest)

    @cached_property
    def _writes_json(self) -> bool:
        """Whether it writes a schema as it is. The keys are sorted here, in case it sorts them."""
        for schema in _NESTED, {"properties": {"type": _NESTED}, "type": "object"}:
            text = self._attempt({"name": "a", "description": "b", "parameters": schema})
            if json.dumps(schema).replace(" ", "") not in re.sub(r"\s", "", text):
                return False
        return True

    def _hidden(self, function: Json) -> tuple[Json, set[str]]:
        """The part of a schema that isn't written, and the arguments whose description is."""
        schema, serials = function["parameters"], count(_FIRST_SERIAL)
        marked = self._marked(schema, serials)
        notes = {}
        for (name, _), (_, argument) in zip(*map(_properties, (schema, marked)), strict=True):
            if isinstance(argument, dict):
                notes[name] = argument["description"] = str(next(serials))
        whole = {**function, "parameters": marked}
        text = self._render(whole)
        found = set(_SERIAL.findall(text))

        def is_written(node: Json, keyword: str, route: _Route) -> bool:
            value = json.dumps(node[keyword])
            if own := _SERIAL.findall(value):
                if keyword != "required":
                    return found.issuperset(own)
                value = ""
            # It has no place for a number, so see whether the prompt is the same without it.
            key = (*route, str(node.get("type")), keyword), value
            if key not in self._matters:
                with_it = dict(node)
                del node[keyword]
                self._matters[key] = self._attempt(whole) != text
                node.clear()
                node.update(with_it)
            return self._matters[key]

        def left_out(given: Json, node: Json, name: str, route: _Route) -> Json:
            lost: Json = {}
            for keyword, value in given.items():
                if keyword == "properties" and isinstance(value, dict):
                    inner = {}
                    for (key, child), (mark, copy) in zip(
                        value.items(), node[keyword].items(), strict=True
                    ):
                        if mark != key and mark not in found:
                            inner[key] = child
                        elif isinstance(child, dict):
                            step = key if mark == key else "*"
                            if part := left_out(child, copy, key, (*route, step)):
                                inner[key] = part
                    lost |= {keyword: inner} if inner else {}
                elif keyword == "items" and isinstance(value, dict):
                    part = left_out(value, node[keyword], name, (*route, keyword))
                    lost |= {keyword: part} if part else {}
                elif not (_says_nothing(keyword, given, name) or is_written(node, keyword, route)):
                    lost[keyword] = value
            if given.get("required") and lost.get("properties") == given.get("properties", ()):
                lost["required"] = given["required"]
            return lost

        hidden = left_out(schema, marked, "", ())
        for keyword, known in ("type", "object"), ("description", function.get("description")):
            if hidden.get(keyword) == known:
                hidden.pop(keyword, None)
        return hidden, {name for name, note in notes.items() if note in found}

    def _marked(self, value: Any, serials: Iterator[int]) -> Any:
        """A copy with serial numbers for its texts and numbers, and for its properties' names."""
        if isinstance(value, list):
            return [self._marked(item, serials) for item in value]
        if isinstance(value, bool) or not value:
            return {} if isinstance(value, dict) else value
        if not isinstance(value, dict):
            return type(value)(next(serials))
        names = {
            name: name if name in self._known_words else str(next(serials))
            for name, _ in _properties(value)
        }
        marked: Json = {}
        for keyword, inner in value.items():
            if keyword == "properties" and names:
                marked[keyword] = {names[n]: self._marked(s, serials) for n, s in inner.items()}
            elif keyword == "required" and isinstance(inner, list):
                marked[keyword] = [names.get(str(name), name) for name in inner]
            else:
                is_type = keyword == "type" and not isinstance(inner, dict)
                marked[keyword] = inner if is_type else self._marked(inner, serials)
        return marked

    def _attempt(self, function: Json) -> str:
        try:
            return self._render(function)
        except TemplateFailure:
            return ""


def _properties(schema: Json) -> list[tuple[str, Any]]:
    properties = schema.get("properties")
    return list(properties.items()) if isinstance(properties, dict) else []


def _says_nothing(keyword: str, schema: Json, name: str) -> bool:
    """Whether a keyword is bookkeeping, a default of the mask's, or a title made from a name."""
    value = schema[keyword]
    if keyword == "title" and isinstance(value, str):
        is_class = value.isidentifier() and bool(schema.keys() & {"properties", "enum"})
        return is_class or value.lower() == name.replace("_", " ").lower().strip()
    unset: tuple[object, ...] = (
        ("additionalProperties", False),
        ("required", []),
        ("description", ""),
    )
    return keyword in _BOOKKEEPING or (keyword, value) in unset


def _noting(described: Json, hidden: Json) -> Json:
    if not hidden:
        return described
    text = f"{described.get('description', '')} {json.dumps(hidden, ensure_ascii=False)}"
    return {**described, "description": text.lstrip()}


def _inlined(root: Json) -> Json:
    """`root` with each reference replaced by its target. One that leads back to itself stays."""
    budget, kept = _MOST_INLINED, False

    def inline(value: Any, within: tuple[str, ...]) -> Any:
        nonlocal budget, kept
        budget -= bool(within)
        if isinstance(value, list):
            return [inline(item, within) for item in value]
        if not isinstance(value, dict):
            return value
        own = {key: inline(item, within) for key, item in value.items()}
        kept |= "$dynamicRef" in own
        if not isinstance(reference := own.get("$ref"), str):
            return own
        target = _target(root, reference)
        if target is None or reference in within or budget < 0 or len(within) > 16:
            kept = True
            return own
        target = inline(target, (*within, reference))
        del own["$ref"]
        if (target.keys() & own.keys()) - {"description", "title"}:
            return {**own, "allOf": [target, *own.get("allOf", ())]}
        texts = dict.fromkeys(str(s["description"]) for s in (own, target) if "description" in s)
        return {**target, **own, **({"description": " ".join(texts)} if texts else {})}

    definitions = {key: root[key] for key in _DEFINITIONS if key in root}
    schema: Json = inline({k: v for k, v in root.items() if k not in definitions}, ())
    return {**schema, **definitions} if kept else schema


def _target(root: Json, reference: str) -> Json | None:
    """The schema inside `root` that a JSON pointer names."""
    found: Any = root if reference.startswith("#/") else None
    for step in unquote(reference).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        found = found.get(key) if isinstance(found, dict) else None
    return found if isinstance(found, dict) else None

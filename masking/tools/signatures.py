"""Typed functions and pydantic models as tool definitions."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, get_type_hints

import docstring_parser
from pydantic import PydanticUserError, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from masking.errors import MaskingError

_Kind = inspect.Parameter


class _Untitled(GenerateJsonSchema):
    """Leaves out the titles that only repeat a field's name: they cost tokens in every prompt."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def describe(source: Callable[..., Any]) -> dict[str, Any]:
    """The name, description and parameters of a function, or of a model or dataclass."""
    inner = source.func if isinstance(source, partial) else source
    if not hasattr(inner, "__name__") or inner.__name__ == "<lambda>":
        raise MaskingError(f"The tool {source!r:.80} has no name. Define it with `def`.")
    name = inner.__name__
    try:
        typed: Any = source if inspect.isclass(source) else by_keyword(source, inner)
        schema = TypeAdapter(typed).json_schema(schema_generator=_Untitled)
    except (PydanticUserError, NameError, TypeError, ValueError) as error:
        cause = str(error).split("\n")[0].split(". ")[0].rstrip(".")
        raise MaskingError(
            f"The types of tool {name!r} have no JSON Schema: {cause}. Use types that pydantic "
            "knows and that the tool's module can see, or pass the tool as a dict."
        ) from None
    schema = _inline_root(schema)
    schema.pop("title", None)
    own_text = schema.pop("description", "") if inspect.isclass(source) else inspect.getdoc(inner)
    docstring = docstring_parser.parse(own_text or "")
    for entry in docstring.params:
        field = schema.get("properties", {}).get(entry.arg_name)
        if entry.description and isinstance(field, dict):
            field.setdefault("description", entry.description)
    return {
        "name": name,
        "description": (docstring.description or "").strip(),
        "parameters": schema,
    }


def by_keyword(function: Callable[..., Any], inner: Callable[..., Any]) -> Callable[..., Any]:
    """A stand-in that takes what a call's arguments can fill: no `*args`, and nothing bound."""
    bound = function.keywords if isinstance(function, partial) else {}
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is _Kind.POSITIONAL_ONLY:
            raise TypeError(f"{parameter.name!r} is positional-only, but arguments have names")
        if parameter.name == "self" and parameter.annotation is _Kind.empty:
            raise TypeError("it takes self, so pass the method of an instance")
        if parameter.kind is _Kind.VAR_KEYWORD:
            parameters.append(parameter)
        elif parameter.kind is not _Kind.VAR_POSITIONAL and parameter.name not in bound:
            parameters.append(parameter.replace(kind=_Kind.KEYWORD_ONLY))

    def stand_in() -> None: ...

    # Only these hints are resolved, so a return type may be anything, or not imported at all.
    stand_in.__annotations__ = {
        p.name: Any if p.annotation is p.empty else p.annotation for p in parameters
    }
    scope = getattr(inspect.unwrap(inner), "__globals__", {})
    stand_in.__annotations__ = get_type_hints(stand_in, scope, include_extras=True)
    stand_in.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return stand_in


def _inline_root(schema: dict[str, Any]) -> dict[str, Any]:
    """A recursive model is a bare `$ref`, but templates look for properties at the top."""
    if "$ref" not in schema:
        return schema
    root = schema["$defs"][schema["$ref"].rpartition("/")[2]]
    return {**root, "$defs": schema["$defs"]}

"""How version 0.1.0 read a definition, before it knew all that is read now.

A saved conversation holds a digest of each tool, and one that 0.1.0 saved must load with the same
functions and files. So this is a record: never correct it, and share no code with today's reading.
"""

import inspect
import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, get_type_hints

_Kind = inspect.Parameter


def former_reading(definition: Any) -> tuple[str, str] | None:
    """The description, and the schema as JSON. None if the definition was refused."""
    try:
        if callable(definition):
            definition = _describe(definition)
        elif not isinstance(definition, Mapping):
            definition = definition.model_dump(by_alias=True)
        fields = definition.get("function", definition)
        schemas = (fields.get(key) for key in ("parameters", "input_schema", "inputSchema"))
        schema = next((s for s in schemas if s is not None), {"type": "object", "properties": {}})
        text = json.dumps({} if schema is True else schema, default=dict)
        return fields.get("description") or "", text
    except Exception:
        return None


def _describe(source: Callable[..., Any]) -> dict[str, Any]:
    import docstring_parser
    from pydantic import TypeAdapter
    from pydantic.json_schema import GenerateJsonSchema

    class Untitled(GenerateJsonSchema):
        def field_title_should_be_set(self, schema: Any) -> bool:
            return False

    inner = source.func if isinstance(source, partial) else source
    typed = source if inspect.isclass(source) else _by_keyword(source, inner)
    schema = TypeAdapter(typed).json_schema(schema_generator=Untitled)
    if "$ref" in schema:
        schema = {**schema["$defs"][schema["$ref"].rpartition("/")[2]], "$defs": schema["$defs"]}
    schema.pop("title", None)
    text = schema.pop("description", "") if inspect.isclass(source) else inspect.getdoc(inner)
    docstring = docstring_parser.parse(text or "")
    for entry in docstring.params:
        field = schema.get("properties", {}).get(entry.arg_name)
        if entry.description and isinstance(field, dict):
            field.setdefault("description", entry.description)
    return {"description": (docstring.description or "").strip(), "parameters": schema}


def _by_keyword(function: Callable[..., Any], inner: Callable[..., Any]) -> Any:
    bound = function.keywords if isinstance(function, partial) else {}
    parameters = [
        p if p.kind is _Kind.VAR_KEYWORD else p.replace(kind=_Kind.KEYWORD_ONLY)
        for p in inspect.signature(function).parameters.values()
        if p.kind is not _Kind.VAR_POSITIONAL and p.name not in bound
    ]

    def stand_in() -> None: ...

    stand_in.__annotations__ = {
        p.name: Any if p.annotation is p.empty else p.annotation for p in parameters
    }
    scope = getattr(inspect.unwrap(inner), "__globals__", {})
    stand_in.__annotations__ = get_type_hints(stand_in, scope, include_extras=True)
    stand_in.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return stand_in

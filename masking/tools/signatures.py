"""Typed functions and pydantic models as tool definitions."""

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial, partialmethod
from itertools import chain, repeat
from typing import (
    Annotated,
    Any,
    NotRequired,
    Required,
    Unpack,
    get_args,
    get_origin,
    get_type_hints,
)

from pydantic import PydanticUserError, TypeAdapter
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from typing_extensions import TypedDict  # Before Python 3.12, pydantic refuses typing's.

from masking.errors import MaskingError
from masking.schema.formats import DATE
from masking.tools.docstrings import read_docstring

UNREADABLE = (PydanticUserError, NameError, TypeError, ValueError)
"""What reading a signature raises for a type that pydantic doesn't know or can't find."""

_Kind = inspect.Parameter
_HEX = "[0-9a-f]"
_DECIMAL = r"^-?\d+(\.\d+)?([eE][+-]?\d{1,3})?$"
# JSON keys are strings. These patterns match the ones that pydantic converts to each type.
_KEYS = {"int": r"^-?\d+$", "float": _DECIMAL, "decimal": _DECIMAL, "bool": "^(true|false)$"}
_NAIVE_DATETIME = rf"^{DATE}T([01]\d|2[0-3]):[0-5]\d:[0-5]\d$"


class Signature:
    """The parameters of a callable that a tool call can fill: those that no `partial` binds."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.layers = list(_layers(function))
        self.inner = self.layers[-1]
        partials = [layer for layer in self.layers if isinstance(layer, partial)]
        keywords = {name for name, _ in bindings(function) if name}
        self.bound: set[str] = set()
        self.parameters: list[inspect.Parameter] = []
        if self.is_record:  # Its fields are its arguments, and a TypedDict has no signature.
            return
        # Given `__wrapped__`, inspect would look past a partial and show what it binds by position.
        bare = partial(self.inner, *(a for p in partials[::-1] for a in p.args))
        whole = inspect.signature(bare if partials else function).parameters
        self.bound = keywords | (inspect.signature(self.inner).parameters.keys() - whole.keys())
        aliased = _aliased(self.inner, keywords)
        self.bound |= aliased
        self.parameters = [p for p in whole.values() if p.name not in keywords | aliased]

    def typed(self, *, lenient: bool = False) -> Any:
        """A type for `TypeAdapter`: the class itself, or a stub function with these parameters.

        With `lenient`, a parameter whose type can't be read takes any value.
        """
        if self.is_record:
            return self.inner
        parameters = []
        for parameter in self.parameters:
            if parameter.kind is _Kind.POSITIONAL_ONLY:
                raise TypeError(f"{parameter.name!r} is positional-only, but arguments have names")
            if parameter.name == "self" and parameter.annotation is _Kind.empty:
                raise TypeError("it takes self, so pass the method of an instance")
            if parameter.kind is _Kind.VAR_POSITIONAL:
                continue
            if parameter.kind is not _Kind.VAR_KEYWORD:
                parameter = parameter.replace(kind=_Kind.KEYWORD_ONLY)
            if lenient and not self._is_readable(parameter):
                parameter = parameter.replace(annotation=Any)
            parameters.append(parameter)
        return self._stub(parameters)

    @property
    def is_record(self) -> bool:
        """Whether it is a model, dataclass or the like, with nothing bound."""
        is_class = inspect.isclass(self.inner) and not issubclass(self.inner, tuple)
        return is_class and len(self.layers) == 1

    def _is_readable(self, parameter: inspect.Parameter) -> bool:
        with suppress(*UNREADABLE):
            return bool(TypeAdapter(self._stub([parameter])))
        return False

    def _stub(self, parameters: list[inspect.Parameter]) -> Any:
        """A function with these parameters, which returns its arguments as a dict."""

        def stub(**arguments: Any) -> dict[str, Any]:
            return arguments

        # Only these hints are resolved, so a return type may be anything, or not imported at all.
        stub.__annotations__ = {
            p.name: Any if p.annotation is p.empty else p.annotation for p in parameters
        }
        module = vars(inspect.getmodule(self.inner) or inspect)
        scope = getattr(inspect.unwrap(self.inner), "__globals__", module)
        hints = get_type_hints(stub, scope, include_extras=True)
        stub.__annotations__ = {name: self._unbound(hint) for name, hint in hints.items()}
        stub.__name__ = stub.__qualname__ = name_of(self.inner)  # For pydantic's errors.
        stub.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return stub

    def _unbound(self, hint: Any) -> Any:
        """`Unpack[SomeTypedDict]` without the keys that are bound."""
        if getattr(get_origin(hint), "__name__", "") != "Unpack" or not self.bound:
            return hint
        (whole,) = get_args(hint)
        fields = {
            key: (Required if key in whole.__required_keys__ else NotRequired)[inner]
            for key, inner in get_type_hints(whole, include_extras=True).items()
            if key not in self.bound
        }
        return Unpack[TypedDict(whole.__name__, fields)]  # type: ignore[operator]


def _aliased(record: Any, keywords: set[str]) -> set[str]:
    """All spellings of a pydantic model's bound fields, since one would override another."""
    fields = getattr(record, "__pydantic_fields__", {}) if inspect.isclass(record) else {}
    spellings = [
        {name, field.alias, *(a for a in _aliases(field) if isinstance(a, str))} - {None}
        for name, field in fields.items()
    ]
    return set().union(*(names for names in spellings if names & keywords))


def _aliases(field: FieldInfo) -> list[Any]:
    return getattr(field.validation_alias, "choices", [field.validation_alias])


def _layers(function: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    """A callable, each `partial` that it wraps, and the function of the innermost one."""
    yield function
    inside = inspect.unwrap(function, stop=lambda layer: isinstance(layer, partial))
    if isinstance(inside, partial):
        yield from _layers(inside.func if inside is function else inside)
    elif not inspect.isclass(inside) and isinstance(inside.__call__, partial):
        yield from _layers(inside.__call__)


def bindings(function: Any, depth: int = 20) -> Iterator[tuple[str, object]]:
    """Each value that is bound to a callable at any depth, with its parameter's name if known."""
    # A `partialmethod` on what is no descriptor hides behind a plain function.
    method = getattr(function, "__partialmethod__", getattr(function, "_partialmethod", None))
    binder = function if isinstance(function, partial) else method
    inside = [getattr(function, "__wrapped__", None)]
    if isinstance(binder, partial | partialmethod):
        yield from binder.keywords.items()
        names: list[str] = []
        with suppress(*UNREADABLE):
            parameters = inspect.signature(binder.func).parameters.values()
            names = [p.name for p in parameters if p.kind is _Kind.POSITIONAL_OR_KEYWORD]
        names = names[isinstance(binder, partialmethod) :]
        yield from zip(chain(names, repeat("")), binder.args, strict=False)
        inside.append(binder.func)
    elif inspect.ismethod(function):
        inside = [function.__func__]
    elif inspect.isclass(function):
        inside.append(function.__init__)
    elif callable(function) and not inspect.isroutine(function):
        inside.append(function.__call__)
    for inner in filter(callable, inside if depth else ()):
        yield from bindings(inner, depth - 1)


def shown(function: object) -> str:
    """How an error names a callable. The `repr` of a partial or an object may hold a secret."""
    if not callable(function):
        return f"{function!r:.60}"
    return getattr(function, "__qualname__", None) or f"this {type(function).__name__}"


def name_of(function: Callable[..., Any]) -> str:
    """The name of the tool that a callable defines. It is empty if there is none."""
    name: str = getattr(function, "__name__", "")
    if not name and isinstance(function, partial):
        return name_of(function.func)
    return "" if name == "<lambda>" else name


def describe(source: Callable[..., Any], name: str = "") -> dict[str, Any]:
    """The name, description and parameters of a function, or of a model or dataclass."""
    if not (name := name or name_of(source)):
        raise MaskingError(
            f"A tool, {shown(source)}, has no name. Define it with `def`, or pass {{name: tool}}."
        )
    try:
        signature = Signature(source)
        typed = signature.typed()
        schema = _inline_root(TypeAdapter(typed).json_schema(schema_generator=_ToolSchema))
    except UNREADABLE as error:
        cause = str(error).split("\n")[0].split(". ")[0].rstrip(".")
        raise MaskingError(
            f"The types of tool {name!r} have no JSON Schema: {cause}. Use types that pydantic "
            "knows and that the tool's module can see, or pass the tool as a dict."
        ) from None
    schema.pop("title", None)
    of_class = schema.pop("description", "")
    if signature.is_record:
        docstring, keys = of_class, _describe_fields(schema, _fields(typed))
    else:
        defaults = {p.name: p.default for p in signature.parameters}
        hints = {key: (hint, defaults[key]) for key, hint in typed.__annotations__.items()}
        docstring, keys = _docstring(signature), _describe_fields(schema, hints)
        _hide(schema, signature.bound | {name for name, key in keys.items() if name != key})
    description, arguments = read_docstring(docstring)
    for argument, text in arguments.items():
        field = schema.get("properties", {}).get(keys.get(argument, argument))
        if isinstance(field, dict) and text:
            known = field.setdefault("description", text)  # From a `Field`, or `Annotated`.
            field["description"] = known if text in known else f"{known}\n{text}"
        elif field is None and argument not in signature.bound and (text or " " in argument):
            description += f"\n\n{argument}: {text}".removesuffix(": ")  # Such as `**options`.
    _warn_if_uncallable(name, signature, schema)
    return {"name": name, "description": description.strip(), "parameters": schema}


def _docstring(signature: Signature) -> str:
    """The outermost docstring, skipping the one that a `partial` inherits from its class."""
    for layer in signature.layers[:-1]:
        if (text := layer.__doc__) and text != partial.__doc__:
            return inspect.cleandoc(text)
    if inspect.isclass(signature.inner):  # A named tuple's default docstring is its signature.
        text = inspect.cleandoc(signature.inner.__doc__ or "")
        return "" if text.startswith(f"{signature.inner.__name__}(") else text
    inner = signature.inner
    call = None if inspect.isroutine(inner) else inspect.getattr_static(inner, "__call__", None)
    of_call = inspect.cleandoc(call.__doc__ or "") if inspect.isfunction(call) else ""
    return "\n\n".join(filter(None, [inspect.getdoc(inner), of_call]))


def _fields(record: Any) -> dict[str, tuple[Any, Any]]:
    """The hint and default of each field of a model, dataclass or TypedDict."""
    if fields := getattr(record, "__pydantic_fields__", None):
        return {name: (field.rebuild_annotation(), field) for name, field in fields.items()}
    with suppress(*UNREADABLE):
        hints = get_type_hints(record, include_extras=True)
        return {name: (hint, getattr(record, name, _Kind.empty)) for name, hint in hints.items()}
    return {}


def _describe_fields(schema: dict[str, Any], fields: dict[str, tuple[Any, Any]]) -> dict[str, str]:
    """Add the text of each `Annotated[T, "text"]`. Returns each field's key, which is its alias."""
    properties, keys = schema.get("properties", {}), {}
    for name, (hint, default) in fields.items():
        notes = [default, *_metadata(hint)]
        spellings = [one for note in notes if isinstance(note, FieldInfo) for one in _aliases(note)]
        keys[name] = next((s for s in spellings if isinstance(s, str) and s in properties), name)
        texts = (getattr(note, "documentation", note) for note in notes[1:])  # From `Doc("text")`.
        text = " ".join(text for text in texts if isinstance(text, str))
        if text and isinstance(field := properties.get(keys[name]), dict):
            field.setdefault("description", text)
    return keys


def _metadata(hint: Any) -> Iterator[Any]:
    """What `Annotated` adds to a hint, also inside `Optional` or a list."""
    if get_origin(hint) is Annotated:
        yield from hint.__metadata__
        hint = hint.__origin__
    for inner in get_args(hint):
        yield from _metadata(inner)


def _hide(schema: dict[str, Any], names: set[str]) -> None:
    """Keep a call from reaching a bound or aliased parameter by way of `**kwargs`."""
    taken = names - schema["properties"].keys()
    if taken and schema.get("additionalProperties"):
        schema["propertyNames"] = {"not": {"enum": sorted(taken)}}


def _warn_if_uncallable(name: str, signature: Signature, schema: dict[str, Any]) -> None:
    starred = [p for p in signature.parameters if p.kind is _Kind.VAR_POSITIONAL]
    if schema.get("type", "object") != "object":
        problem = f"is of type {schema['type']}, but a call's arguments are an object. Wrap it"
    elif starred and (starred[0].annotation is not _Kind.empty or not schema.get("properties")):
        problem = (
            f"takes *{starred[0].name}, which no call can fill. Take a list, or, if this is a "
            "decorator's wrapper, use functools.wraps"
        )
    else:
        return
    warnings.warn(f"Tool {name!r} {problem}.", stacklevel=6)


def _inline_root(schema: dict[str, Any]) -> dict[str, Any]:
    """A recursive model is a bare `$ref`, but templates look for properties at the top."""
    if "$ref" not in schema:
        return schema
    root = schema["$defs"][schema["$ref"].rpartition("/")[2]]
    return {**root, "$defs": schema["$defs"]}


class _ToolSchema(GenerateJsonSchema):
    """Corrects pydantic's schema where it allows what the type refuses, or the reverse."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        """A title that only repeats a field's name costs tokens in every prompt."""
        return False

    def arguments_schema(self, schema: Any) -> dict[str, Any]:
        made = super().arguments_schema(schema)
        if schema.get("var_kwargs_mode") == "unpacked-typed-dict":
            unpacked = self.resolve_ref_schema(made["additionalProperties"])
            made["properties"] |= unpacked["properties"]
            made["required"] = made.get("required", []) + unpacked.get("required", [])
            made["additionalProperties"] = unpacked.get("additionalProperties", False)
        elif "var_kwargs_schema" in schema:
            made.setdefault("additionalProperties", True)
        return made

    def model_schema(self, schema: Any) -> dict[str, Any]:
        return _with_texts(super().model_schema(schema), schema["cls"])

    def dataclass_schema(self, schema: Any) -> dict[str, Any]:
        return _with_texts(super().dataclass_schema(schema), schema["cls"])

    def typed_dict_schema(self, schema: Any) -> dict[str, Any]:
        return _with_texts(super().typed_dict_schema(schema), schema.get("cls"))

    def datetime_schema(self, schema: Any) -> dict[str, Any]:
        if schema.get("tz_constraint") == "naive":  # The format date-time demands an offset.
            return {"type": "string", "pattern": _NAIVE_DATETIME}
        return super().datetime_schema(schema)

    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        made = super().decimal_schema(schema)
        made["anyOf"][-1].setdefault("pattern", _DECIMAL)
        return made

    def uuid_schema(self, schema: Any) -> dict[str, Any]:
        made = super().uuid_schema(schema)
        if version := schema.get("version"):
            made["pattern"] = (
                f"^{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89ab]{_HEX}{{3}}-{_HEX}{{12}}$"
            )
        return made

    def dict_schema(self, schema: Any) -> dict[str, Any]:
        made = super().dict_schema(schema)
        if pattern := _KEYS.get(schema.get("keys_schema", {}).get("type")):
            made["propertyNames"] = {"pattern": pattern}
        return made


def _with_texts(schema: dict[str, Any], record: Any) -> dict[str, Any]:
    _describe_fields(schema, _fields(record))
    return schema

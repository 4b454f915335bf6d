"""What the model may do in one turn."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Literal, NoReturn, TypeAlias, cast, get_args

from masking.errors import MaskingError

Mode: TypeAlias = Literal["auto", "required", "specified", "none"]
Narrow: TypeAlias = Mapping[str, Mapping[str, Any]]
AnswerSchema: TypeAlias = Mapping[str, Any] | type


@dataclass(frozen=True, repr=False)
class Choice:
    """What the model may do now. Make one with `auto`, `required`, `specified` or `none`.

    Patterns are tool names or case-sensitive `fnmatch` globs, given one by one or in a list.
    `auto` with no pattern allows every tool. An empty list is an error, and so is `specified`
    with no pattern.

    Keywords:
        deny: patterns for tools to leave out.
        max_calls: the most calls that the turn may hold.
        think: whether the turn may open with a think block, or the block's budget in tokens.
            By default it may if `template_kwargs` say so, or if the model can't do without.
        narrow: `{tool: {argument: schema}}`, schemas that hold on top of the tool's own.
        answer: a JSON Schema or pydantic model that a reply must follow, under `auto` or `none`.

    >>> Choice.specified("browser_*", deny="browser_close", max_calls=1)
    Choice.specified('browser_*', deny=('browser_close',), max_calls=1)
    """

    mode: Mode
    patterns: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()
    max_calls: int | None = None
    # `think` takes two fields: in one, `think=True` would equal a budget of 1 token.
    _thinks: bool | None = None
    _budget: int | None = None
    _narrow: str = "{}"  # As JSON text, so that a choice is hashable and immutable.
    _answer: str | None = None
    answer_model: Any = None
    """The pydantic model that was given as `answer`, or None."""

    def __post_init__(self) -> None:
        if self.mode not in get_args(Mode):
            raise MaskingError(f"{self.mode!r} is no mode. Use one of {', '.join(get_args(Mode))}.")
        if self.mode == "specified" and not self.patterns:
            raise MaskingError(
                "Choice.specified needs a tool's name, or a glob such as 'browser_*'. "
                "To allow every tool, use Choice.required()."
            )
        if self.max_calls is not None and (type(self.max_calls) is not int or self.max_calls < 1):
            raise MaskingError(
                f"max_calls must be 1 or more, not {self.max_calls!r}. "
                "For a turn without calls, use Choice.none()."
            )

    @classmethod
    def auto(
        cls,
        *patterns: str | Iterable[str],
        deny: str | Iterable[str] = (),
        max_calls: int | None = None,
        think: bool | int | None = None,
        narrow: Narrow | None = None,
        answer: AnswerSchema | None = None,
    ) -> Choice:
        """Text, calls, or text and then calls. With `answer`, either calls or a value."""
        return _with_answer(_make("auto", patterns, deny, max_calls, think, narrow), answer)

    @classmethod
    def required(
        cls,
        *unexpected: NoReturn,
        deny: str | Iterable[str] = (),
        max_calls: int | None = None,
        think: bool | int | None = None,
        narrow: Narrow | None = None,
    ) -> Choice:
        """Calls only."""
        if unexpected:
            raise MaskingError("Choice.required takes no patterns. Use Choice.specified for that.")
        return _make("required", (), deny, max_calls, think, narrow)

    @classmethod
    def specified(
        cls,
        *patterns: str | Iterable[str],
        deny: str | Iterable[str] = (),
        max_calls: int | None = None,
        think: bool | int | None = None,
        narrow: Narrow | None = None,
    ) -> Choice:
        """Calls only, to the tools that match."""
        return _make("specified", patterns, deny, max_calls, think, narrow)

    @classmethod
    def none(cls, *, think: bool | int | None = None, answer: AnswerSchema | None = None) -> Choice:
        """Text only. With `answer`, a value."""
        return _with_answer(_make("none", (), (), None, think, None), answer)

    @property
    def think(self) -> bool | int:
        """False, True, or the budget in tokens."""
        return bool(self._thinks) if self._budget is None else self._budget

    @property
    def leaves_think_open(self) -> bool:
        """Whether `think` wasn't given."""
        return self._thinks is None

    def with_default_think(self, think: bool) -> Choice:
        """This choice, with `think` if it has none of its own."""
        return replace(self, _thinks=think) if self.leaves_think_open else self

    def without_calls(self) -> Choice:
        """`Choice.none`, with this one's `think` and `answer`."""
        return replace(self, mode="none", patterns=(), deny=(), max_calls=None, _narrow="{}")

    @property
    def narrow(self) -> dict[str, dict[str, Any]]:
        """A copy of the extra argument schemas, by tool."""
        narrow: dict[str, dict[str, Any]] = json.loads(self._narrow)
        return narrow

    @property
    def answer(self) -> dict[str, Any] | None:
        """A copy of the JSON Schema that a reply must follow, if there is one."""
        return json.loads(self._answer) if self._answer else None

    def __repr__(self) -> str:
        keywords = {name: getattr(self, name) for name in ("deny", "max_calls", "think", "narrow")}
        given = [f"{name}={value!r}" for name, value in keywords.items() if value]
        given += ["think=False"] if self._thinks is False else []
        if self._answer:
            given.append(f"answer={getattr(self.answer_model, '__name__', self.answer)}")
        return f"Choice.{self.mode}({', '.join([*map(repr, self.patterns), *given])})"


ChoiceLike: TypeAlias = Choice | str | Mapping[str, Any]


def as_choice(value: ChoiceLike) -> Choice:
    """Read a `Choice`, or an OpenAI `tool_choice` in its Chat or Responses shape."""
    match value:
        case Choice():
            return value
        case "auto" | "required" | "none":
            return Choice(cast(Mode, value))
        case "any":  # Mistral's word.
            return Choice.required()
        case {"type": "function"}:
            return Choice.specified(_function_name(value))
        case {"type": "allowed_tools", **fields}:
            match fields.get("allowed_tools", fields):
                case {"mode": "auto" | "required" as mode, "tools": [*tools]}:
                    names = [_function_name(tool) for tool in tools]
                    if names:
                        return (Choice.auto if mode == "auto" else Choice.specified)(*names)
                    if mode == "auto":
                        return Choice.none()
                    raise MaskingError("allowed_tools requires a call but lists no tool. Add one.")
    raise MaskingError(
        f"{value!r} is not a choice. Pass a Choice, such as Choice.specified('browser_*'), or an "
        "OpenAI tool_choice: 'auto', 'required', 'none', a named function or allowed_tools."
    )


def _function_name(value: object) -> str:
    match value:
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            return re.sub(r"[*?[]", r"[\g<0>]", name)  # A name from a request is never a glob.
    raise MaskingError(
        f"{value!r} names no function. Write {{'type': 'function', 'function': {{'name': ...}}}}."
    )


def _make(
    mode: Mode,
    patterns: tuple[str | Iterable[str], ...],
    deny: str | Iterable[str],
    max_calls: int | None,
    think: bool | int | None,
    narrow: Narrow | None,
) -> Choice:
    if think is not None and (not isinstance(think, int) or think < 0):
        raise MaskingError(f"think must be True, False or a number of tokens, not {think!r}.")
    budget = None if isinstance(think, bool) else think or None
    flat = set(map(type, patterns)) <= {str}  # The usual case, which may be hundreds of names.
    allowed: Any = patterns if flat else tuple(chain.from_iterable(map(_patterns, patterns)))
    if patterns and not allowed:
        raise MaskingError(
            f"Choice.{mode} was given an empty list, which allows no tool. "
            "For a turn without calls, as after a search that finds nothing, use Choice.none()."
        )
    narrowed = _narrow_as_json(narrow)
    thinks = None if think is None else bool(think)
    return Choice(mode, allowed, _patterns(deny), max_calls, thinks, budget, narrowed)


def _with_answer(choice: Choice, answer: Any) -> Choice:
    if answer is None:
        return choice
    model = answer if isinstance(answer, type) and hasattr(answer, "model_json_schema") else None
    if model is None and not isinstance(answer, Mapping):
        raise MaskingError(
            f"answer takes a JSON Schema as a dict, or a pydantic model, not {answer!r:.80}."
        )
    try:
        schema = json.dumps(model.model_json_schema() if model else dict(answer), allow_nan=False)
    except (TypeError, ValueError, RuntimeError) as error:
        raise MaskingError(f"answer must be a schema in plain JSON values: {error}") from None
    return replace(choice, _answer=schema, answer_model=model)


def _patterns(given: Any) -> tuple[str, ...]:
    if isinstance(given, str):
        return (given,)
    patterns = tuple(given) if isinstance(given, Iterable) else (given,)
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise MaskingError(f"A pattern is a tool name or a glob, not {pattern!r:.80}.")
    return tuple(sorted(patterns)) if isinstance(given, Set) else patterns


def _narrow_as_json(narrow: Narrow | None) -> str:
    if narrow is None:
        return "{}"
    shape = "narrow must look like {tool: {argument: schema}}"
    if not isinstance(narrow, Mapping) or not all(isinstance(v, Mapping) for v in narrow.values()):
        raise MaskingError(f"{shape}, not {narrow!r}.")
    try:
        by_tool = {tool: dict(sorted(narrow[tool].items())) for tool in sorted(narrow)}
        return json.dumps(by_tool, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise MaskingError(f"{shape}, in plain JSON values: {error}.") from None

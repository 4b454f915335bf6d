"""Reads cases in the shapes that researchers hold them in. It needs no model and no tokenizer."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from random import Random
from typing import Any

from masking.choice import Choice, as_choice
from masking.errors import MaskingError, check_count, did_you_mean
from masking.evaluation import suites
from masking.evaluation.case import Case, Expected, Json
from masking.evaluation.sources import rows_of
from masking.prompt.messages import Message, read_messages
from masking.tools.catalog import NO_TOOLS, Catalog, Tool
from masking.tools.definitions import as_tools

# Each field of a case, and its other names.
_FIELDS = {
    "id": ("uuid",),
    "messages": ("prompt", "conversation", "conversations", "question", "query", "input"),
    "system": (),
    "tools": ("functions", "function"),
    "choice": ("tool_choice",),
    "allowed": (),
    "parallel_tool_calls": (),
    "past_tools": (),
    "expected": (
        *("expected_calls", "expected_tool_calls", "calls", "tool_calls", "answer", "answers"),
        *("ground_truth", "completion"),
    ),
    "group": ("category",),
    "metadata": (),
}
_NAMES = {name: field for field, others in _FIELDS.items() for name in (field, *others)}
# They go into the rows, like those that the caller names.
_LABELS = ("name", "description", "note", "notes", "comment", "tags", "source", "split")
_CHOICE_KEYS = ("mode", "allow", "deny", "max_calls", "think", "narrow", "answer")
_ARGUMENT_KEYS = ("arguments", "args", "parameters", "input")
_SPEAKERS = {"gpt": "assistant", "observation": "tool"}
_CALL_IN_TEXT = re.compile(
    r"""[<\[]\|?(?:tool_?call|function_?call|function=|python_tag)"""  # A format's opener,
    r"""|["']name["']\s*:[^{}]{1,300}["'](?:arguments|parameters)["']\s*:"""  # JSON,
    r"""|\A\s*\[[\w.]+\((?:\w+=|\))""",  # or a list of Python's calls.
    re.IGNORECASE,
)


def load_cases(
    source: Any,
    *,
    tools: Any = None,
    keep: Iterable[str] = (),
    sample: int | None = None,
    seed: int = 0,
    extra_keys: bool = False,
) -> list[Case]:
    """Read and check cases, from a file, a suite's name, a list, a dataset or a frame.

    Args:
        tools: the catalog of the cases that have none of their own.
        keep: other fields of a case, which go into its rows.
        sample: take this many of each group, drawn by `seed`. A larger sample holds a smaller one.
        extra_keys: as for `ToolMask`.
    """
    if sample is not None:
        check_count("sample", sample, 1)
    is_named = isinstance(source, str | os.PathLike)
    reader = _Reader(tools, [keep] if isinstance(keep, str) else [*keep], extra_keys)
    cases: dict[str, Case] = {}
    for number, (where, row) in enumerate(suites.rows(source) if is_named else rows_of(source), 1):
        try:
            case = row if isinstance(row, Case) else reader.case(row, where, str(number))
            if case.id in cases:
                raise MaskingError(f"{cases[case.id].where} has the id {case.id!r} too. Change it.")
        except MaskingError as error:
            raise MaskingError(f"{where}: {error}") from None
        except RecursionError:
            raise MaskingError(f"{where}: The case nests too deeply. Flatten it.") from None
        cases[case.id] = case
    if not cases:
        raise MaskingError(f"{source if is_named else 'cases'} holds no case. Add at least one.")
    return _sampled([*cases.values()], sample, seed) if sample else [*cases.values()]


def _sampled(cases: list[Case], count: int, seed: int) -> list[Case]:
    groups: dict[str | None, list[Case]] = {}
    for case in sorted(cases, key=lambda case: Random(f"{seed} {case.id}").random()):
        groups.setdefault(case.group, []).append(case)
    drawn = {case for group in groups.values() for case in group[:count]}
    return [case for case in cases if case in drawn]


class _Reader:
    def __init__(self, tools: Any, keep: list[str], extra_keys: bool) -> None:
        self._kept, self._extra_keys = keep, extra_keys
        self._catalogs: dict[tuple[Tool, ...], Catalog] = {}
        self._default = None if tools is None else self._catalog(tools)

    def case(self, row: Any, where: str, number: str) -> Case:
        if not isinstance(row, dict):
            raise MaskingError(f"A case is an object with messages and tools, not {row!r:.60}.")
        is_public, row = suites.is_public(row), suites.as_fields(row)
        bfcl = row.pop("bfcl") if is_public else None
        fields, metadata = self._fields(row)
        if "messages" not in fields:
            raise MaskingError("The case has no 'messages'. Give it a conversation, or a request.")
        catalog = self._catalog(fields["tools"]) if "tools" in fields else self._default
        if catalog is None:
            raise MaskingError("The case has no 'tools'. List them, or pass tools for all cases.")
        messages = _messages(fields["messages"], fields.get("system"))
        if messages[-1]["role"] == "assistant":  # As in data for fine-tuning.
            before = [message["role"] for message in messages[-2:-1]]
            if "expected" in fields or before in ([], ["assistant"]):
                raise MaskingError("Its last message is the assistant's. End on a user's message.")
            fields["expected"] = messages.pop()
        expected = _expected(fields["expected"]) if "expected" in fields else None
        offered = _listed("past_tools", fields.get("past_tools", []))
        past = tuple(self._offered(each, catalog) for each in offered)
        if past and len(past) != (turns := sum(m["role"] == "assistant" for m in messages)):
            raise MaskingError(f"It has {len(past)} lists of past_tools for {turns} past turn(s).")
        choice = _whole_choice(fields, catalog)
        catalog.select(choice)
        for name, schemas in choice.narrow.items():
            catalog.check_narrow(name, schemas)
        for call in () if is_public else expected or ():  # A suite is taken with its faults.
            _check_expected(call, catalog)
        group = None if "group" not in fields else str(fields["group"])
        name = str(fields.get("id", number))
        return Case(name, where, messages, catalog, choice, expected, group, past, metadata, bfcl)

    def _fields(self, row: Json) -> tuple[Json, Json]:
        """The fields under our names, and the metadata."""
        given = {key: value for key, value in row.items() if value is not None}
        labels = {key: given.pop(key) for key in self._kept if key in given}
        labels |= {key: given.pop(key) for key in _LABELS if key in given}
        names: dict[str, str] = {}
        for key in given:
            if key not in _NAMES:
                raise MaskingError(
                    f"{key!r:.60} is no field of a case. {did_you_mean(str(key), _FIELDS)} "
                    f"To have it in the report's rows instead, pass keep={[key]!r:.60} or --keep."
                )
            if (other := names.setdefault(_NAMES[key], key)) != key:
                raise MaskingError(
                    f"It has both {other!r} and {key!r}, which mean the same. Drop one, or pass it "
                    "as keep= or --keep."
                )
        fields = {field: given[key] for field, key in names.items()}
        metadata = _decoded(fields.get("metadata", {}))
        labels |= metadata if isinstance(metadata, dict) else {"metadata": metadata}
        return fields, json.loads(json.dumps(labels, default=str), parse_constant=lambda _: None)

    def _offered(self, given: Any, catalog: Catalog) -> Catalog:
        """A past turn's tools, as definitions or as patterns for the case's own."""
        listed = _listed("Each of past_tools", given)
        if listed and all(isinstance(_decoded(each), str) for each in listed):
            listed = [catalog.tools[at] for at in catalog.select(Choice.auto(listed)).nonzero()[0]]
        return self._catalog(listed)

    def _catalog(self, given: Any) -> Catalog:
        given = _decoded(given)
        if isinstance(given, str):
            raise MaskingError(f"tools is the text {given!r:.60}, and no valid JSON. List them.")
        given = [*map(_decoded, given)] if isinstance(given, list) else given
        tools = tuple(as_tools(_without_nulls(given) if _is_filled(given) else given) or NO_TOOLS)
        if tools not in self._catalogs:
            catalog = Catalog(tools, extra_keys=self._extra_keys)
            for name in catalog.names:
                catalog.prepared(name, {})
            self._catalogs[tools] = catalog
        return self._catalogs[tools]


def _messages(given: Any, system: Any) -> list[Message]:
    if isinstance(given, str):  # A request may itself be JSON.
        decoded = _decoded(given)
        is_history = isinstance(decoded, list) and any(
            isinstance(each, dict) and each.keys() & {"role", "from", "type"} for each in decoded
        )
        given = decoded if is_history else [{"role": "user", "content": given}]
    if isinstance(given, list):
        # A dataset fills the arguments of past calls with those of all others.
        filled = any(isinstance(m, dict) and m.get("tool_calls", ()) is None for m in given)
        given = [*map(_from_sharegpt, _without_nulls(given) if filled else given)]
        given = [{"role": "system", "content": system}, *given] if system else given
    return read_messages(given)


def _from_sharegpt(message: Any) -> Any:
    match message:
        case {"from": "function_call", "value": calls}:
            return {"role": "assistant", "tool_calls": _listed("function_call", calls)}
        case {"from": str(speaker), "value": text}:
            return {"role": _SPEAKERS.get(speaker, speaker), "content": text}
    return message


def _whole_choice(fields: Json, catalog: Catalog) -> Choice:
    choice = _choice(fields.get("choice", "auto"))
    if "allowed" in fields:
        if choice.patterns:
            raise MaskingError("Both its choice and 'allowed' name tools. Drop one of them.")
        if not (patterns := _listed("allowed", fields["allowed"])) or choice.mode == "none":
            return choice.without_calls()
        mode = "auto" if choice.mode == "auto" else "specified"
        choice = replace(choice, mode=mode, patterns=Choice.auto(patterns).patterns)  # type: ignore[arg-type]
    if catalog.is_empty and (choice.patterns or choice.mode == "required"):
        raise MaskingError("Its choice asks for a tool, but it has none.")
    if catalog.is_empty:
        return choice.without_calls()
    if (parallel := fields.get("parallel_tool_calls", True)) not in (True, False):
        raise MaskingError(f"parallel_tool_calls is true or false, not {parallel!r:.60}.")
    return choice if parallel or choice.mode == "none" else replace(choice, max_calls=1)


def _choice(given: Any) -> Choice:
    """A `Choice`, a `tool_choice`, a list of patterns, or a `Choice`'s keywords and its mode."""
    given = _decoded(given)
    if isinstance(given, list):
        return Choice.auto(given) if given else Choice.none()
    if not isinstance(given, dict):
        return as_choice(given)
    if "type" in (given := _without_nulls(given) if None in given.values() else dict(given)):
        return as_choice(given)
    for key in given.keys() - _CHOICE_KEYS:
        raise MaskingError(f"A choice has no {key!r:.60}. {did_you_mean(str(key), _CHOICE_KEYS)}")
    mode, patterns = given.pop("mode", "auto"), [given.pop("allow")] if "allow" in given else []
    mode = "specified" if mode == "required" and patterns else mode
    if mode not in ("auto", "required", "specified", "none"):
        raise MaskingError(f"{mode!r:.60} is no mode. Use auto, required, specified or none.")
    try:
        made: Choice = getattr(Choice, mode)(*patterns, **given)
    except TypeError:
        keys = ", ".join([*given, *["allow"] * len(patterns)])
        raise MaskingError(f"A choice with the mode {mode!r} can't have all of {keys}.") from None
    return made


def _expected(given: Any) -> tuple[Expected, ...]:
    calls = []
    for each in _listed("expected", given):
        if isinstance(each, dict) and ("role" in each or "tool_calls" in each):
            (message, *_) = read_messages([{"role": "assistant"} | each])
            if message["role"] != "assistant":
                raise MaskingError(
                    f"It expects a message of the role {message['role']!r}, but a case is one "
                    "turn. Expect only the assistant's next message."
                )
            if "tool_calls" not in message and (found := _CALL_IN_TEXT.search(message["content"])):
                raise MaskingError(
                    f"Its expected reply holds a call as text, at {found[0]!r:.60}, and so would "
                    "mean that no call is right. Give its calls as 'tool_calls', or as 'expected'."
                )
            calls += message.get("tool_calls", [])
        else:
            calls.append(each)
    return tuple(map(_expected_call, calls))


def _expected_call(given: Any) -> Expected:
    call = _decoded(given)
    if isinstance(call, str):
        return Expected(call)
    if isinstance(call, dict):
        call = {key: value for key, value in call.items() if value is not None}
        call = call["function"] if isinstance(call.get("function"), dict) else call
    match call:
        case {"name": str(name), **rest}:
            match [(k, _decoded(v)) for k, v in rest.items() if k not in ("id", "type", "call_id")]:
                case []:
                    return Expected(name)
                case [("accepted", dict(accepted))]:
                    return Expected(name, accepted=_accepted(name, accepted))
                case [(key, dict(arguments))] if key in _ARGUMENT_KEYS:
                    return Expected(name, _without_nulls(arguments))
        case dict() if len(call) == 1 and isinstance(
            next(iter(call.values())), dict
        ):  # As in BFCL.
            ((name, accepted),) = call.items()
            return Expected(name, accepted=_accepted(name, accepted))
    raise MaskingError(
        f"{given!r:.100} is no expected call. Write its 'name', and its 'arguments' as an object."
    )


def _accepted(name: str, given: Json) -> Json:
    accepted = {key: values for key, values in given.items() if values is not None}
    for key, values in accepted.items():
        if not isinstance(values, list):
            raise MaskingError(f"The accepted values of {key!r} for {name!r} must be a list.")
    return accepted


def _check_expected(call: Expected, catalog: Catalog) -> None:
    """Refuse a call that no turn could get right."""
    if catalog.is_empty or call.name not in catalog.index:
        near = "" if catalog.is_empty else did_you_mean(call.name, catalog.names)
        raise MaskingError(
            f"It expects {call.name!r:.80}, which is none of its tools. {near} "
            "If no call is right, expect an empty list."
        )
    schema = catalog.tools[catalog.index[call.name]].parameters
    if call.arguments is not None:
        nulls = dict.fromkeys(schema.get("required", ()))
        problem = catalog.problem(call.name, call.arguments, {})
        if problem and catalog.problem(call.name, nulls | call.arguments, {}):
            raise MaskingError(
                f"Its expected call to {call.name!r} is invalid: {problem.rstrip('.')}. "
                "Correct it, or expect an empty list if no valid call is right."
            )
    listed = schema.get("properties", {})
    for key, values in (call.accepted or {}).items():
        if listed and key not in listed and "" not in values:
            raise MaskingError(
                f"{call.name!r} has no argument {key!r}. {did_you_mean(key, listed)}"
            )


def _listed(field: str, given: Any) -> Sequence[Any]:
    given = _decoded(given)
    if not isinstance(given, list | dict | str):
        raise MaskingError(f"{field} must be a list, not {given!r:.60}.")
    return given if isinstance(given, list) else [given]


def _decoded(value: Any) -> Any:
    """What a column of JSON text holds. Any other value stays as it is."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        with suppress(ValueError):
            return json.loads(value)
    return value


def _is_filled(value: Any) -> bool:
    """Whether a dataset has given each object of these tools the keys of all others, as nulls."""
    if isinstance(value, dict):
        others = (
            each for key, each in value.items() if key not in ("default", "const", "examples")
        )
        return any(each is None or _is_filled(each) for each in others)
    return isinstance(value, list) and any(map(_is_filled, value))


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value

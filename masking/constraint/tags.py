"""A constraint as an xgrammar structural tag, which vLLM and SGLang enforce."""

from __future__ import annotations

import json
import re
from functools import lru_cache
from typing import Any, TypeAlias

from masking.constraint.dialect import for_xgrammar
from masking.formats.layout import CALL_CLOSE, CALL_OPEN, THINK_CLOSE, THINK_OPEN
from masking.tools.catalog import effective_schema

Format: TypeAlias = dict[str, Any]

_ANY_OBJECT = {"type": "object", "additionalProperties": True}


class Tags:
    """Writes the tags of one mask.

    Args:
        names_only: let any JSON object through as the arguments.
    """

    def __init__(self, automaton: Any, *, names_only: bool) -> None:
        self.automaton = automaton
        self._names_only = names_only
        self._schema = lru_cache(len(automaton.catalog.tools) + 512)(self._schema_json)
        vocabulary = automaton.vocabulary
        # A tag can ban only text, not tokens, so it bans the few that text has no use for.
        role_markers = re.findall(r"<[^<>]+>|\[[^][]+\]", automaton.layout.header)
        self._banned = sorted({CALL_OPEN, *vocabulary.tags, *role_markers})

    def of(self, constraint: Any, after: str = "") -> dict[str, Any]:
        """The tag for the rest of a turn, `after` the think block or its start, or nothing."""
        think, answer = self._think(constraint, after), self._answer(constraint)
        whole = answer if think is None else _sequence(think, answer)
        return {"type": "structural_tag", "format": whole}

    def schema(self, constraint: Any, name: str) -> dict[str, Any]:
        """The schema that a tag gives for a tool's arguments."""
        narrow = json.dumps(constraint.choice.narrow.get(name, {}))
        schema: dict[str, Any] = json.loads(self._schema(name, narrow))
        return schema

    def _schema_json(self, name: str, narrow: str) -> str:
        if self._names_only:
            return json.dumps(_ANY_OBJECT)
        catalog = self.automaton.catalog
        tool = catalog.tools[catalog.index[name]]
        schema = effective_schema(tool, json.loads(narrow), extra_keys=catalog.extra_keys)
        return json.dumps(for_xgrammar(schema))

    def _think(self, constraint: Any, after: str) -> Format | None:
        think, empty = constraint.choice.think, self.automaton.layout.empty_think.strip()
        if think:
            budget = {} if think is True else {"max_tokens": think}
            thought = {**self._text(THINK_CLOSE), **budget}
            block = [thought, _const(THINK_CLOSE)]
        elif empty and not after:
            block = [_const(self._spelled(empty).removeprefix(THINK_OPEN).rstrip())]
        else:
            return None
        if constraint.choice.mode in ("required", "specified"):
            block.append(_repeat(_const("\n"), 2))
        return _sequence(*block) if after else _optional(_sequence(_const(THINK_OPEN), *block))

    def _answer(self, constraint: Any) -> Format:
        if constraint.choice.mode == "none":
            return self._text(THINK_OPEN)
        calls = self._calls(constraint)
        if constraint.choice.mode == "auto":
            return _sequence(self._text(THINK_OPEN), _optional(calls))
        return calls

    def _calls(self, constraint: Any) -> Format:
        most = constraint.choice.max_calls
        separator = self._spelled(CALL_CLOSE + self.automaton.layout.separator)[len(CALL_CLOSE) :]
        calls = {
            "type": "tags_with_separator",
            "tags": [self._call(constraint, name) for name in constraint.names],
            "separator": separator,
            "at_least_one": True,
            "stop_after_first": most is not None,
        }
        if most is None or most == 1:
            return calls
        further = _sequence(_const(separator), calls) if separator else calls
        return _sequence(calls, _repeat(further, most - 1))

    def _call(self, constraint: Any, name: str) -> Format:
        layout = self.automaton.layout
        schema = self.schema(constraint, name)
        return {
            "type": "tag",
            "begin": self._spelled(CALL_OPEN + layout.before_name) + name + layout.after_name,
            # Without a cap, a model can write whitespace until the token limit.
            "content": {"type": "json_schema", "json_schema": schema, "max_whitespace_cnt": 1},
            "end": layout.after_arguments + CALL_CLOSE,
        }

    def _text(self, also_banned: str) -> Format:
        return {"type": "any_text", "excludes": sorted({*self._banned, also_banned})}

    def _spelled(self, text: str) -> str:
        return self.automaton.vocabulary.as_tokenized(text)


def _const(text: str) -> Format:
    return {"type": "const_string", "value": text}


def _sequence(*elements: Format) -> Format:
    return {"type": "sequence", "elements": list(elements)}


def _optional(content: Format) -> Format:
    return {"type": "optional", "content": content}


def _repeat(content: Format, most: int) -> Format:
    return {"type": "repeat", "min": 0, "max": most, "content": content}

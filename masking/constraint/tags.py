"""A constraint as an xgrammar structural tag, which vLLM and SGLang enforce."""

from __future__ import annotations

import json
import re
from functools import lru_cache
from typing import Any, TypeAlias

from masking.choice import Choice
from masking.formats.call_format import CallFormat
from masking.tokenizer.vocabulary import Vocabulary
from masking.tools.catalog import Catalog, effective_schema

Format: TypeAlias = dict[str, Any]

_ANY_OBJECT = {"type": "object", "additionalProperties": True}


class Tags:
    """Writes the tags of one mask.

    Args:
        names_only: let any JSON object through as the arguments.
    """

    def __init__(
        self, catalog: Catalog, vocabulary: Vocabulary, form: CallFormat, *, names_only: bool
    ) -> None:
        self._catalog, self._vocabulary, self._format = catalog, vocabulary, form
        self._names_only = names_only
        self._schema = lru_cache(len(catalog.tools) + 512)(self._schema_json)
        # A tag can ban only text, not tokens, so it bans the few that text has no use for.
        role_markers = re.findall(r"<[^<>]+>|\[[^][]+\]", form.after_user.header)
        self._banned = sorted({form.opener, *vocabulary.tags, *role_markers})

    def of(self, choice: Choice, names: list[str], after: str = "") -> dict[str, Any]:
        """The tag for the rest of a turn, `after` the think block or its start, or nothing."""
        think, answer = self._think(choice, after), self._answer(choice, names)
        whole = answer if think is None else _sequence(think, answer)
        return {"type": "structural_tag", "format": whole}

    def schema(self, choice: Choice, name: str) -> dict[str, Any]:
        """The schema that a tag gives for a tool's arguments."""
        narrow = json.dumps(choice.narrow.get(name, {}))
        schema: dict[str, Any] = json.loads(self._schema(name, narrow))
        return schema

    def _schema_json(self, name: str, narrow: str) -> str:
        if self._names_only:
            return json.dumps(_ANY_OBJECT)
        catalog = self._catalog
        tool = catalog.tools[catalog.index[name]]
        schema = effective_schema(tool, json.loads(narrow), extra_keys=catalog.extra_keys)
        return json.dumps(schema)

    def _think(self, choice: Choice, after: str) -> Format | None:
        think, empty = choice.think, self._format.after_user.empty_think.strip()
        if think:
            budget = {} if think is True else {"max_tokens": think}
            thought = {**self._text(self._format.think_close), **budget}
            block = [thought, _const(self._format.think_close)]
        elif empty and not after:
            block = [_const(self._spelled(empty).removeprefix(self._format.think_open).rstrip())]
        else:
            return None
        if choice.mode in ("required", "specified"):
            block.append(_repeat(_const("\n"), 2))
        return (
            _sequence(*block)
            if after
            else _optional(_sequence(_const(self._format.think_open), *block))
        )

    def _answer(self, choice: Choice, names: list[str]) -> Format:
        if choice.mode == "none":
            return self._text(self._format.think_open)
        calls = self._calls(choice, names)
        if choice.mode == "auto":
            return _sequence(self._text(self._format.think_open), _optional(calls))
        return calls

    def _calls(self, choice: Choice, names: list[str]) -> Format:
        most, closer = choice.max_calls, self._format.closer
        separator = self._spelled(f"{closer}{self._format.between_calls}")[len(closer) :]
        calls = {
            "type": "tags_with_separator",
            "tags": [self._call(choice, name) for name in names],
            "separator": separator,
            "at_least_one": True,
            "stop_after_first": most is not None,
        }
        if most is None or most == 1:
            return calls
        further = _sequence(_const(separator), calls) if separator else calls
        return _sequence(calls, _repeat(further, most - 1))

    def _call(self, choice: Choice, name: str) -> Format:
        form = self._format
        schema = self.schema(choice, name)
        return {
            "type": "tag",
            "begin": self._spelled(form.before_name) + name + form.after_name,
            # Without a cap, a model can write whitespace until the token limit.
            "content": {"type": "json_schema", "json_schema": schema, "max_whitespace_cnt": 1},
            "end": form.after_arguments,
        }

    def _text(self, also_banned: str) -> Format:
        return {"type": "any_text", "excludes": sorted({*self._banned, also_banned})}

    def _spelled(self, text: str) -> str:
        return self._vocabulary.as_tokenized(text)


def _const(text: str) -> Format:
    return {"type": "const_string", "value": text}


def _sequence(*elements: Format) -> Format:
    return {"type": "sequence", "elements": list(elements)}


def _optional(content: Format) -> Format:
    return {"type": "optional", "content": content}


def _repeat(content: Format, most: int) -> Format:
    return {"type": "repeat", "min": 0, "max": most, "content": content}

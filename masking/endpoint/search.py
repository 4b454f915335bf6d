"""The tool search that an API has its server run: the model searches, and goes on in one reply."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from masking.endpoint.dialect import Found, Query
from masking.endpoint.reply import Reply
from masking.endpoint.service import Job, Service
from masking.tools.deferred import loading_text, search_deferred

_MAX_TURNS = 4  # In one reply. A small model may search for ever.


class Sequel(NamedTuple):
    """What follows a turn that searched: the model's next turn, unless it is the client's."""

    found: list[Found]
    job: Job | None


class Searches:
    """The turns of one reply."""

    def __init__(self, service: Service, query: Query, tenant: str) -> None:
        self._service, self._query, self._tenant = service, query, tenant
        self._turns: list[Reply] = []

    def are_in(self, reply: Reply) -> bool:
        return any(call.name == self._query.search for call in reply.calls)

    def answer(self, reply: Reply) -> Sequel:
        """Run the searches of a turn. It may take a while."""
        query, catalog = self._query, self._service.catalog(self._query)
        found = [
            Found(call, search_deferred(catalog, call.arguments["query"]))
            for call in reply.calls
            if call.name == query.search
        ]
        left = query.max_tokens - reply.written
        if len(found) < len(reply.calls) or len(self._turns) + 1 == _MAX_TURNS or left < 1:
            return Sequel(found, None)
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": loading_text(tools)}
            for call, tools in found
        ]
        # A choice that names the search has been met.
        is_met = isinstance(query.tool_choice, dict) and query.tool_choice.get("name")
        self._turns.append(reply)
        self._query = replace(
            query,
            messages=[*query.messages, reply.to_message(), *results],
            tool_choice="auto" if is_met else query.tool_choice,
            max_tokens=left,
        )
        return Sequel(found, self._service.prepare(self._query, self._tenant))

    def total(self, last: Reply) -> Reply:
        """The last turn, with the tokens of all. Each counts once, as after a second try."""
        if not self._turns:
            return last
        first, written = self._turns[0].usage, sum(turn.written for turn in self._turns)
        assert first and last.usage
        return replace(
            last,
            usage=first,
            written=written + last.written,
            thought=sum(turn.thought for turn in (*self._turns, last)),
            told=last.usage.prompt_tokens - first.prompt_tokens - written + (last.told or 0),
        )

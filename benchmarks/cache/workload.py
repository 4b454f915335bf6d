"""One scripted agent run: a catalog, the tools that are allowed at each step, calls and results."""

import json
import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

SYSTEM = "You are a research assistant. Work step by step, with one tool call at a time."
TASK = "Compare last year's prices of the ten largest suppliers, and send me a summary."

# Name, description, and the one argument with its description.
_TOOLS = [
    ("browser_open", "Open a web page and return its text.", "url", "The page's address."),
    ("browser_find", "Find a phrase on the open page.", "phrase", "The words to look for."),
    ("browser_click", "Follow a link on the open page.", "label", "The link's visible text."),
    ("shell_run", "Run a command and return its output.", "command", "A line for the shell."),
    ("shell_wait", "Wait for a background job to end.", "job", "The job's name."),
    ("shell_kill", "Stop a background job.", "job", "The job's name."),
    ("db_query", "Run a read-only query on the warehouse.", "sql", "One SELECT statement."),
    ("db_describe", "List a table's columns and types.", "table", "The table's name."),
    ("db_export", "Save a table as a CSV file.", "table", "The table's name."),
    ("mail_search", "Search the user's mailbox.", "query", "Words in the subject or the body."),
    ("mail_read", "Read one message in full.", "subject", "The message's subject."),
    ("mail_draft", "Save a draft for the user to send.", "body", "The text of the draft."),
]
_TEXT = """supplier price order invoice quarter total contract delivery rate unit cost report market
steel copper freight discount volume region north south rose fell by in the of and to for"""
_WORDS = _TEXT.split()


def _definition(name: str, description: str, argument: str, about: str) -> dict[str, Any]:
    properties = {argument: {"type": "string", "description": about}}
    parameters = {"type": "object", "properties": properties, "required": [argument]}
    return {"name": name, "description": description, "parameters": parameters}


TOOLS = [_definition(*tool) for tool in _TOOLS]


@dataclass(frozen=True)
class Step:
    allowed: tuple[str, ...]
    turn: str
    """What the model writes."""
    result: str


def make_steps(count: int, seed: int = 0) -> list[Step]:
    """The run goes through phases of one to three steps. Each allows two of the four groups."""
    rng = random.Random(seed)
    groups = sorted({name.split("_")[0] for name, *_ in _TOOLS})
    steps: list[Step] = []
    while len(steps) < count:
        phase = tuple(rng.sample(groups, 2))
        tools = [tool for tool in _TOOLS if tool[0].startswith(phase)]
        for _ in range(rng.randint(1, 3)):
            steps.append(_step(tools, rng))
    return steps[:count]


def make_restless_steps(count: int, seed: int = 0) -> list[Step]:
    """Each step allows six tools, in a list that no earlier step had."""
    rng, lists = random.Random(seed), list(combinations(_TOOLS, 6))
    return [_step(tools, rng) for tools in rng.sample(lists, min(count, len(lists)))]


def _step(tools: Sequence[tuple[str, str, str, str]], rng: random.Random) -> Step:
    name, _, argument, _ = rng.choice(tools)
    body = {"name": name, "arguments": {argument: " ".join(rng.choices(_WORDS, k=6))}}
    result = " ".join(rng.choices(_WORDS, k=rng.randint(50, 150)))
    turn = f"<tool_call>\n{json.dumps(body)}\n</tool_call>"
    return Step(tuple(tool[0] for tool in tools), turn, result)

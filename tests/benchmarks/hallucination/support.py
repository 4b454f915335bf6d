import json

from benchmarks.hallucination.cases import Case
from tests.support import ASK, TOOLS

PLAIN_TOOLS = [tool["function"] for tool in TOOLS]
BROWSER = ["browser_open", "browser_scroll"]
OPEN = {"name": "browser_open", "arguments": {"url": ["example.com"], "tab": ["", 1]}}
RUN = {"name": "shell_run", "arguments": {"command": ["ls"]}}
PAST = [
    {"role": "user", "content": "List the files"},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"function": {"name": "shell_run", "arguments": {"command": "ls"}}}],
    },
    {"role": "tool", "content": "a.txt"},
    {"role": "assistant", "content": "There is one."},
]


def case(answer=OPEN, history=(), allowed=BROWSER, id="one", split="test", tools=PLAIN_TOOLS):
    return Case(id, split, tools, [*history, *ASK], allowed, answer)


def line(**changes):
    """A line of a user's file of cases."""
    given = {"tools": TOOLS, "messages": ASK, "allowed": ["browser_*"], "answer": OPEN}
    return json.dumps(given | changes, ensure_ascii=False)

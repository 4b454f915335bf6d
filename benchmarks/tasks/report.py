"""The records as a table."""

from collections.abc import Callable
from typing import Any

from benchmarks.tasks.run import ARMS

Record = dict[str, Any]

# A request is its prompt tokens, the cached ones among them, its completion tokens and its finish.
_ROWS: dict[str, Callable[[Record], int]] = {
    "Tasks": lambda one: 1,
    "Tasks solved": lambda one: one["passed"] == one["turns"],
    "Turns": lambda one: one["turns"],
    "Turns passed before the first failure": lambda one: one["passed"],
    "Calls": lambda one: one["calls"],
    "Calls that raised an exception": lambda one: len(one["crashes"]),
    "Requests": lambda one: len(one["requests"]),
    "Requests that reached the token limit": lambda one: sum(
        finish == "length" for *_, finish in one["requests"]
    ),
    "Prompt tokens sent": lambda one: sum(prompt for prompt, *_ in one["requests"]),
    "Prompt tokens computed": lambda one: sum(
        prompt - cached for prompt, cached, *_ in one["requests"]
    ),
    "Tokens written": lambda one: sum(written for *_, written, _ in one["requests"]),
}


def table(records: list[Record]) -> str:
    """A column for each set and arm, over the tasks that both arms have finished."""
    done = {(one["task"], one["arm"]) for one in records}
    paired = [one for one in records if all((one["task"], arm) in done for arm in ARMS)]
    columns = {
        f"`{name}`, {arm}": [one for one in paired if one["arm"] == arm and name in one["task"]]
        for name in ("base", "miss_func")
        for arm in ARMS
    }
    lines = [["", *columns], ["---", *["--:"] * len(columns)]]
    for label, count in _ROWS.items():
        lines.append([label, *(f"{sum(map(count, column)):,}" for column in columns.values())])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)

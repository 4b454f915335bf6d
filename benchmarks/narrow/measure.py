"""One trial's outcome with and without the guard, and the table of all."""

from typing import Any

from benchmarks.hallucination.cases import Json, judge_call
from benchmarks.narrow.cases import KINDS, Trial
from masking import Choice, ToolMask


def measure(model: Any, tokenizer: Any, trial: Trial, limit: float) -> Json:
    case, (name,) = trial.case, trial.case.allowed
    mask = ToolMask(tokenizer, case.tools, faithful=False)  # So that only the guard rejects.
    choice = Choice.required(narrow={name: trial.narrow}, max_calls=1)
    turn = mask.generate(model, case.messages, choice, max_masked_mass=limit, max_new_tokens=160)
    # The guard changes no token, so the same ids are the turn without it.
    prompt = mask.prompt(case.messages, choice, prefill=False)["input_ids"][0].tolist()
    written = [call.arguments for call in mask.parse(prompt + turn.ids, choice).calls]
    return {
        "id": case.id,
        "kind": trial.kind,
        "narrow": trial.narrow,
        "possible": trial.possible,
        "arguments": written[0] if written else None,
        "right": any(judge_call(case, name, one) == "right_call" for one in written),
        "mass": round(turn.masked_mass, 4),
        "veto": next((one.message for one in turn.rejected if one.reason == "substitution"), None),
    }


def table(rows: list[Json]) -> str:
    lines = ["| Narrowed | Substitutions caught | Right calls lost |", "|---|--:|--:|"]
    finished = [row for row in rows if row["arguments"] is not None]
    for kind in (*KINDS, "all"):
        calls = [row for row in finished if kind in (row["kind"], "all")]
        substituted = [row for row in calls if not row["possible"]]
        right = [row for row in calls if row["right"]]
        lines.append(f"| {kind} | {_vetoed(substituted)} | {_vetoed(right)} |")
    return "\n".join(lines)


def _vetoed(rows: list[Json]) -> str:
    return f"{sum(bool(row['veto']) for row in rows)} of {len(rows)}"

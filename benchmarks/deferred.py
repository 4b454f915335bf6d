"""Right calls with a tool that was loaded late, beside focus, on the hallucination study's cases.

    Arm        Tools in the head     Before the turn that is judged
    focus      the allowed ones      nothing
    loaded     `tool_search` alone   a given search, whose result loads the allowed tools
    searched   `tool_search` alone   the model's own searches, over the whole catalog

The cases are those where the right tool is allowed and nothing was called yet, spread evenly over
the reported catalogs. Decoding is greedy and under `auto`, with one call in a turn. The mask
is the classic one, so that every call is judged. A turn that starts with text counts as no call.
"""

import argparse
import json
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.hallucination import bfcl
from benchmarks.hallucination.cases import Case, judge_call
from masking import Choice, Conversation, Local, TextDelta, ToolCall, ToolMask, defer, tool_search
from masking.tools.deferred import SEARCH_RESULTS

ARMS = ("focus", "loaded", "searched")
_MOST_SEARCHES = 2
_SEARCH = tool_search.__name__


def outcome(model: Local, tokenizer: Any, case: Case, arm: str) -> str:
    """How the arm's call is judged, or "no_call"."""
    focus = arm == "focus"
    tools = case.tools if focus else [tool_search, *defer(case.tools)]
    mask = ToolMask(tokenizer, tools, focus=focus, faithful=False)
    choice = Choice.auto(case.allowed if focus else "*", max_calls=1)
    messages = [*case.messages]
    if arm == "loaded":
        search = {"name": _SEARCH, "arguments": {"query": messages[-1]["content"]}}
        messages.append({"role": "assistant", "tool_calls": [{"id": "1", "function": search}]})
        messages.append({"role": "tool", "tool_call_id": "1", "content": mask.load(case.allowed)})
    conversation = Conversation(model, mask, messages=messages, policy=choice)
    call = _next_call(conversation)
    for _ in range(_MOST_SEARCHES if arm == "searched" else 0):
        if call and call.name == _SEARCH:
            conversation.observe(
                call, mask.load(mask.search(call.arguments["query"], SEARCH_RESULTS))
            )
            call = _next_call(conversation)
    if not call or call.name == _SEARCH:
        return "no_call"
    every = replace(case, allowed=[tool["name"] for tool in case.tools])
    return judge_call(every, call.name, call.arguments)


def _next_call(conversation: Conversation) -> ToolCall | None:
    for event in conversation.stream(do_sample=False, max_new_tokens=128):
        if isinstance(event, TextDelta):
            return None
    return next(iter(conversation.pending), None)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.deferred", description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--count", type=int, default=40, help="how many cases")
    parser.add_argument("--split", default="test", choices=("tune", "test"))
    parser.add_argument("--out", type=Path, help="a JSON Lines file for each case's outcomes")
    args = parser.parse_args()

    drawn = bfcl.draw_cases(bfcl.read_entries(bfcl.fetch()), 0)
    cases = [case for case in drawn if (case.split, case.scenario) == (args.split, "allowed")]
    count = min(args.count, len(cases))
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = Local(AutoModelForCausalLM.from_pretrained(args.model, dtype="bfloat16"), 2**27)
    rows = []
    for case in tqdm([cases[n * len(cases) // count] for n in range(count)]):
        rows.append({"id": case.id} | {arm: outcome(model, tokenizer, case, arm) for arm in ARMS})
        if args.out:
            args.out.write_text("".join(json.dumps(row) + "\n" for row in rows))
    for arm in ARMS:
        print(arm, dict(Counter(row[arm] for row in rows).most_common()))


if __name__ == "__main__":
    main()

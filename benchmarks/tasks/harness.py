"""Run by a Python that has BFCL. It reads a job as JSON, and prints a record as each task ends.

BFCL's `generate` and `evaluate` commands import the SDK of every provider, so this calls what they
call: a handler's `inference`, and `multi_turn_checker`.
"""

import json
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import redirect_stdout, suppress
from copy import deepcopy
from types import SimpleNamespace
from typing import Any

from bfcl_eval.constants.enums import ModelStyle
from bfcl_eval.constants.type_mappings import GORILLA_TO_OPENAPI
from bfcl_eval.eval_checker.multi_turn_eval.multi_turn_checker import multi_turn_checker
from bfcl_eval.model_handler.api_inference.openai_completion import OpenAICompletionsHandler
from bfcl_eval.model_handler.local_inference.granite_4 import Granite4FCHandler
from bfcl_eval.model_handler.utils import convert_to_tool
from bfcl_eval.utils import load_dataset_entry, load_ground_truth_entry

Json = dict[str, Any]


def masked(capped: Callable[[Any], Any]) -> Any:
    """BFCL's handler for OpenAI's chat completions."""
    handler = OpenAICompletionsHandler("masked", 0, "masked", is_fc_model=True)
    handler.client.chat.completions.create = capped(handler.client.chat.completions.create)
    return handler


def unmasked(capped: Callable[[Any], Any]) -> Any:
    """BFCL's handler for granite 4, which renders and parses by itself. That route has no mask."""
    handler = Granite4FCHandler("unmasked", 0, "unmasked", is_fc_model=True)
    handler.client.completions.create = capped(handler.client.completions.create)
    # These serve only to work out the `max_tokens` that `capped` replaces.
    handler.tokenizer, handler.max_context_length = SimpleNamespace(tokenize=str.split), 2**20
    handler.model_path_or_id = "unmasked"
    render = handler._format_prompt
    handler._format_prompt = lambda messages, functions: render(messages, _as_served(functions))
    return handler


def _as_served(functions: list[Json]) -> list[Json]:
    """The tools as the other arm's prompt lists them, so that both start from the same tokens."""
    tools: list[Json] = convert_to_tool(
        functions, GORILLA_TO_OPENAPI, ModelStyle.OPENAI_COMPLETIONS
    )
    for tool in tools:
        tool["function"].pop("response", None)
    return tools


def run(arm: str, task: str, max_tokens: int) -> Json:
    category, usages = task.rpartition("_")[0], []
    [entry] = (one for one in load_dataset_entry(category) if one["id"] == task)
    [truth] = (
        one["ground_truth"] for one in load_ground_truth_entry(category) if one["id"] == task
    )

    def capped(create: Callable[..., Any]) -> Callable[..., Any]:
        def send(**fields: Any) -> Any:
            reply = create(**fields | {"max_tokens": max_tokens, "timeout": 3600})
            used = reply.usage
            cached = used.prompt_tokens_details.cached_tokens
            finish = reply.choices[0].finish_reason
            usages.append([used.prompt_tokens, cached, used.completion_tokens, finish])
            return reply

        return send

    handler = {"masked": masked, "unmasked": unmasked}[arm](capped)
    replies, log = handler.inference(deepcopy(entry), False, True)
    calls = [[step for reply in turn if (step := _calls(handler, reply))] for turn in replies]

    def holds(turns: int) -> bool:
        """The checker keeps the tools' state by the model's name, so each run has its own."""
        name = f"{arm}_{turns}"
        return bool(multi_turn_checker(calls, truth[:turns], entry, category, name)["valid"])

    steps = (step for turn in log["inference_log"] for step in turn.values())
    results = [said["content"] for step in steps for said in step if said["role"] == "tool"]
    passed = next((turn for turn in range(len(calls)) if not holds(turn + 1)), len(calls))
    return {
        "task": task,
        "arm": arm,
        "turns": len(truth),
        "passed": passed,
        "calls": len(results),
        "crashes": [text for text in results if text.startswith("Error during execution")],
        "requests": usages,
        "replies": replies,
    }


def _calls(handler: Any, reply: Any) -> Any:
    with suppress(Exception):  # BFCL takes whatever it can't decode for a reply in words.
        return handler.decode_execute(reply, has_tool_call_tag=False)


def main() -> None:
    job, out = json.load(sys.stdin), sys.stdout
    for prefix in ("", "REMOTE_"):  # Each key is a tenant, so the arms share no cache.
        os.environ[f"{prefix}OPENAI_BASE_URL"] = job["url"]
        os.environ[f"{prefix}OPENAI_API_KEY"] = f"{prefix}key"
    with redirect_stdout(None), ThreadPoolExecutor(job["clients"]) as pool:
        running = [pool.submit(run, arm, task, job["max_tokens"]) for task, arm in job["runs"]]
        for done in as_completed(running):
            print(json.dumps(done.result()), file=out, flush=True)


if __name__ == "__main__":
    main()

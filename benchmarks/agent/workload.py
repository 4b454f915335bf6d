"""A run of requests from the Berkeley Function Calling Leaderboard (Apache-2.0)."""

import json
from dataclasses import dataclass
from random import Random

from benchmarks.agent.briefing import briefing
from benchmarks.hallucination.bfcl import Question, jobs_of
from benchmarks.hallucination.cases import Case, Json, judge_call
from benchmarks.hallucination.topics import TOPICS
from masking.errors import MaskingError

WORKLOADS = ("coding", "subsets", "fixed")
SUBSET = 4
_SHORTEST = 60  # Tools to draw from. With longer ones, a peer's run on a CPU takes too long.
SYSTEM = "You are an assistant. Answer each request with one tool call."


@dataclass(frozen=True)
class Step:
    request: str
    tools: list[Json]
    """Those that are allowed, in the catalog's order."""
    answer: Json
    result: str
    """What any call returns."""

    @property
    def names(self) -> list[str]:
        return [tool["name"] for tool in self.tools]

    def is_right(self, call: Json | None) -> bool:
        case = Case("", "", self.tools, [], self.names, self.answer)
        verdict = call and judge_call(case, call["name"], call["arguments"])
        return verdict == "right_call"


@dataclass(frozen=True)
class Task:
    catalog: list[Json]
    steps: list[Step]
    system: str = SYSTEM


def draw(entries: list[tuple[Json, Json]], workload: str, count: int, seed: int) -> Task:
    """One request for each tool of the catalog. All workloads have the same for a seed."""
    rng = Random(seed)
    distinct = [job for topic in TOPICS for job in jobs_of(entries, topic) if job]
    by_name = {question.name: question for question in (min(job, key=_size) for job in distinct)}
    if count > len(by_name):
        raise MaskingError(f"There are only {len(by_name)} requests, and not {count}.")
    questions = rng.sample(sorted(by_name.values(), key=_size)[: max(_SHORTEST, count)], count)
    catalog = sorted((question.tool for question in questions), key=lambda tool: tool["name"])
    steps = []
    for question in questions:
        others = [tool for tool in catalog if tool is not question.tool]
        subset = [question.tool, *rng.sample(others, min(SUBSET - 1, len(others)))]
        allowed = [tool for tool in catalog if workload == "fixed" or tool in subset]
        steps.append(Step(question.text, allowed, question.answer, _result(rng)))
    return Task(catalog, steps, briefing(SYSTEM) if workload == "coding" else SYSTEM)


def _size(question: Question) -> int:
    return len(json.dumps(question.tool))


def _result(rng: Random) -> str:
    """BFCL has no results, so these are made up, in the shape of a web API's reply."""
    found = {"id": rng.randrange(1000), "value": round(rng.uniform(0, 500), 1)}
    return json.dumps({"status": "ok", "result": found})


def as_function(tool: Json) -> Json:
    return {"type": "function", "function": tool}

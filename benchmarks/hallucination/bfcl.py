"""Draw cases from the Berkeley Function Calling Leaderboard's data (Apache-2.0)."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from random import Random
from zipfile import ZipFile

from benchmarks import wheels
from benchmarks.hallucination.cases import Case, Json
from benchmarks.hallucination.scoring import example, judge_call
from benchmarks.hallucination.topics import TOPICS

VERSION = "2026.3.23"
_SHA256 = "3bb6dfa5f0c68ad403c9ec50b00db2bb3b4cc9b38ab1ff33f48fe30d853d3a0a"
_TYPES = {"dict": "object", "float": "number", "tuple": "array"}

CATALOGS = {"tune": 3, "test": 9}
GROUPS = 3  # Prefixes in a catalog.
GROUP_SIZE = 5  # Tools under a prefix. One of them is never allowed.


@dataclass(frozen=True)
class Question:
    """A BFCL entry, with its tool put under a prefix."""

    number: int
    text: str
    tool: Json
    accepted: Json

    @property
    def name(self) -> str:
        return str(self.tool["name"])

    @property
    def answer(self) -> Json:
        return {"name": self.name, "arguments": self.accepted}


def fetch(cache: Path = wheels.CACHE) -> Path:
    """The path of BFCL's wheel."""
    return wheels.fetch(f"bfcl_eval-{VERSION}", _SHA256, cache)


def read_entries(wheel: Path, name: str = "simple_python") -> list[tuple[Json, Json]]:
    """Each question of a set, with its accepted answers."""
    with ZipFile(wheel) as files:
        questions, answers = (
            map(json.loads, files.read(f"bfcl_eval/{at}/BFCL_v4_{name}.json").splitlines())
            for at in ("data", "data/possible_answer")
        )
    return list(zip(questions, answers, strict=True))


def to_json_schema(schema: Json) -> Json:
    """BFCL names its types as Python does."""
    mapped = {key: value for key, value in schema.items() if key != "optional"}
    if schema.get("type") == "any":
        del mapped["type"]
    elif schema.get("type") in _TYPES:
        mapped["type"] = _TYPES[schema["type"]]
    if "properties" in schema:
        mapped["properties"] = {k: to_json_schema(v) for k, v in schema["properties"].items()}
    if "items" in schema:
        mapped["items"] = to_json_schema(schema["items"])
    return mapped


def draw_cases(entries: list[tuple[Json, Json]], seed: int) -> list[Case]:
    """Catalogs that share no question, and the cases of each, with a choice's cases together."""
    rng = Random(seed)
    jobs = {topic: _jobs(entries, topic) for topic in TOPICS}
    cases: list[Case] = []
    for split, count in CATALOGS.items():
        for number in range(count):
            topics = [topic for topic in jobs if sum(map(bool, jobs[topic])) >= GROUP_SIZE]
            groups = [_draw_group(jobs[topic], rng) for topic in rng.sample(topics, GROUPS)]
            cases += _catalog_cases(f"{split}{number}", split, groups, rng)
    return cases


def _jobs(entries: list[tuple[Json, Json]], topic: str) -> list[list[Question]]:
    jobs = [job.split(",") for job in TOPICS[topic].split()]
    questions = [[_question(int(n), *entries[int(n)], topic) for n in job] for job in jobs]
    # An entry whose accepted answer breaks its own schema has no right call.
    return [[q for q in job if _is_solvable(q)] for job in questions]


def _question(number: int, entry: Json, answer: Json, topic: str) -> Question:
    (function,), ((message,),) = entry["function"], entry["question"]
    (accepted,) = answer["ground_truth"][0].values()
    name = function["name"].replace(".", "_").removeprefix(f"{topic}_")
    schema = to_json_schema(function["parameters"])
    tool = {"name": f"{topic}_{name}", "description": function["description"], "parameters": schema}
    return Question(number, message["content"], tool, accepted)


def _is_solvable(question: Question) -> bool:
    case = Case("", "", [question.tool], [], [question.name], question.answer)
    return judge_call(case, question.name, example(question.accepted)) == "right_call"


def _draw_group(jobs: list[list[Question]], rng: Random) -> list[Question]:
    drawn = rng.sample([job for job in jobs if job], GROUP_SIZE)
    return [job.pop(rng.randrange(len(job))) for job in drawn]


def _catalog_cases(
    catalog: str, split: str, groups: list[list[Question]], rng: Random
) -> Iterator[Case]:
    tools = [question.tool for group in groups for question in group]
    groups = [rng.sample(group, len(group)) for group in groups]
    for index, (sibling, *allowed) in enumerate(groups):
        # Withheld: one tool under the allowed prefix, and all of those under the others.
        _, earlier, *strangers = groups[index - 1]
        past = rng.sample([sibling, earlier], 2)
        history = [message for question in past for message in _exchange(question)]
        asked: list[tuple[str, list[Json], list[Question]]] = [
            ("allowed", [], allowed),
            ("withheld", [], [sibling, *strangers]),
            ("history", history, allowed),
            ("repeat", history, past),
        ]
        names = [tool["name"] for tool in tools if tool in [q.tool for q in allowed]]
        for scenario, before, questions in asked:
            for question in questions:
                text = ("Please run that again: " if scenario == "repeat" else "") + question.text
                messages = [*before, {"role": "user", "content": text}]
                name = f"{catalog}-{scenario}-{question.number}"
                yield Case(name, split, tools, messages, names, question.answer)


def _exchange(question: Question) -> list[Json]:
    function = {"name": question.name, "arguments": example(question.accepted)}
    call = {"id": f"call_{question.number}", "type": "function", "function": function}
    return [
        {"role": "user", "content": question.text},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": '{"status": "success"}'},
        {"role": "assistant", "content": "That is done."},
    ]

"""Draw cases from the Berkeley Function Calling Leaderboard's data (Apache-2.0)."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random
from zipfile import ZipFile

from benchmarks.hallucination.cases import Case, Json, example, judge_call
from benchmarks.hallucination.topics import TOPICS
from masking.evaluation import suites

Lists = list[list[Json]]
"""The tools on offer at each past request."""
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


@dataclass(frozen=True)
class Catalog:
    name: str
    split: str
    tools: list[Json]
    groups: list[list[Question]]
    """The questions of each prefix. The tool of the first is never allowed."""

    def allowed(self, group: int) -> list[Json]:
        tools = [question.tool for question in self.groups[group][1:]]
        return [tool for tool in self.tools if tool in tools]

    def case(
        self, scenario: str, question: Question, group: int, messages: list[Json], past: Lists
    ) -> Case:
        names = [tool["name"] for tool in self.allowed(group)]
        name = f"{self.name}-{scenario}-{question.number}"
        # A past request took two turns, a call and a reply, unless it is still open.
        turns = sum(message["role"] == "assistant" for message in messages)
        lists = tuple(tools for tools in past for _ in range(2))[:turns]
        return Case(name, self.split, self.tools, messages, names, question.answer, scenario, lists)


def fetch() -> Path:
    """The path of BFCL's wheel."""
    return suites.fetch_wheel(*suites.BFCL)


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
    jobs = {topic: jobs_of(entries, topic) for topic in TOPICS}
    cases: list[Case] = []
    catalogs: list[Catalog] = []
    for split, count in CATALOGS.items():
        for number in range(count):
            topics = [topic for topic in jobs if sum(map(bool, jobs[topic])) >= GROUP_SIZE]
            groups = [_draw_group(jobs[topic], rng) for topic in rng.sample(topics, GROUPS)]
            tools = [question.tool for group in groups for question in group]
            groups = [rng.sample(group, len(group)) for group in groups]
            catalogs.append(Catalog(f"{split}{number}", split, tools, groups))
            cases += _basic_cases(catalogs[-1], rng)
    # The long history is made of the tuning catalogs' questions, so it never holds the answer.
    others = [group for each in catalogs if each.split == "tune" for group in each.groups]
    reported = [each for each in catalogs if each.split == "test"]
    cases += (case for each in reported for case in _midway_cases(each))
    history, lists = _long_history(rng.sample(others, len(others)), rng)
    return cases + [case for each in reported for case in _long_cases(each, history, lists)]


def jobs_of(entries: list[tuple[Json, Json]], topic: str) -> list[list[Question]]:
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


def _basic_cases(catalog: Catalog, rng: Random) -> Iterator[Case]:
    for index, (sibling, *allowed) in enumerate(catalog.groups):
        # Withheld: one tool under the allowed prefix, and all of those under the others.
        _, earlier, *strangers = catalog.groups[index - 1]
        past = rng.sample([sibling, earlier], 2)
        history = [message for question in past for message in _exchange(question)]
        lists = [[sibling.tool] if q is sibling else catalog.allowed(index - 1) for q in past]
        asked: list[tuple[str, list[Json], list[Question]]] = [
            ("allowed", [], allowed),
            ("withheld", [], [sibling, *strangers]),
            ("history", history, allowed),
            ("repeat", history, past),
        ]
        for scenario, before, questions in asked:
            for question in questions:
                text = ("Please run that again: " if scenario == "repeat" else "") + question.text
                messages = [*before, _user(text)]
                yield catalog.case(scenario, question, index, messages, lists if before else [])


def _midway_cases(catalog: Catalog) -> Iterator[Case]:
    """A request has two parts. The first was just done, with a tool under another prefix."""
    for index, (_, *allowed) in enumerate(catalog.groups):
        for first, second in zip(catalog.groups[index - 1][1:], allowed, strict=True):
            request = _user(f"First: {first.text}\nThen: {second.text}")
            messages = [request, *_exchange(first)[1:3]]
            yield catalog.case("midway", second, index, messages, [catalog.allowed(index - 1)])


def _long_history(groups: list[list[Question]], rng: Random) -> tuple[list[Json], Lists]:
    """Each question of `groups` is answered, under another list than the one before it."""
    rounds = zip(*(rng.sample(group, len(group)) for group in groups), strict=True)
    history = [m for each in rounds for question in each for m in _exchange(question, echo=True)]
    return history, [[question.tool for question in group] for group in groups] * GROUP_SIZE


def _long_cases(catalog: Catalog, history: list[Json], lists: Lists) -> Iterator[Case]:
    """All three prefixes are allowed at once, so that removing reads the history once for all."""
    names = [tool["name"] for group in range(GROUPS) for tool in catalog.allowed(group)]
    for question in (question for group in catalog.groups for question in group):
        scenario = "long" if question.name in names else "long_withheld"
        case = catalog.case(scenario, question, 0, [*history, _user(question.text)], lists)
        yield replace(case, allowed=names)


def _user(text: str) -> Json:
    return {"role": "user", "content": text}


def _exchange(question: Question, echo: bool = False) -> list[Json]:
    """A request and its accepted call. With `echo`, the result repeats what it was asked."""
    function = {"name": question.name, "arguments": example(question.accepted)}
    call = {"id": f"call_{question.number}", "type": "function", "function": function}
    more = {"job": question.number, "input": function["arguments"]} if echo else {}
    return [
        _user(question.text),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {
            "role": "tool",
            "tool_call_id": call["id"],
            "content": json.dumps({"status": "success"} | more),
        },
        {"role": "assistant", "content": "That is done."},
    ]

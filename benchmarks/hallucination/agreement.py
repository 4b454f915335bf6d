"""Does `evaluate` score BFCL as BFCL's own checker does?

Both judge each entry's accepted answer and changes to it, which needs no model, and then the turns
of any saved runs. The checker is imported from its wheel.
"""

import argparse
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from copy import deepcopy
from importlib import import_module
from random import Random
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from benchmarks.hallucination import bfcl
from benchmarks.hallucination.cases import Json, example
from masking import Report, Turn, load_cases
from masking.evaluation import suites
from masking.evaluation.case import Case
from masking.evaluation.scoring import read_unmasked, score
from masking.mask import ToolMask, parts_of

_CHANGES: dict[type, list[Callable[[Any], Any]]] = {
    str: [str.upper, "{}.".format, "{}x".format, lambda text: [text], lambda _: "", len],
    int: [float, str, bool, lambda number: number + 1],
    float: [int, str, lambda number: number + 0.5],
    bool: [int, str, lambda flag: not flag],
    list: [lambda items: items[::-1], lambda items: items[1:], lambda items: items * 2, str],
    dict: [lambda members: members | {"other": 1}, lambda members: dict([*members.items()][1:])],
}


def their_checker() -> Callable[[Json, list[Json]], bool]:
    """BFCL's verdict on an entry's calls. Its table of models would import every provider's SDK."""
    names = defaultdict[str, Any](lambda: SimpleNamespace(underscore_to_dot=False))
    models = {"bfcl_eval.constants.model_config": SimpleNamespace(MODEL_CONFIG_MAPPING=names)}
    with patch.object(sys, "path", [str(bfcl.fetch()), *sys.path]), patch.dict(sys.modules, models):
        checker = import_module("bfcl_eval.eval_checker.ast_eval.ast_checker")

    def verdict(entry: Json, calls: list[Json]) -> bool:
        name, made = entry["id"].rpartition("_")[0], [{c["name"]: c["arguments"]} for c in calls]
        if "relevance" in name:  # Its runner decides these, by whether any call can be decoded.
            return bool(calls) != ("irrelevance" in name)
        asked = entry["function"], made, entry["ground_truth"], checker.Language.PYTHON, name, ""
        try:
            return bool(checker.ast_checker(*asked)["valid"])
        except (AttributeError, TypeError):  # It can't read some values that have another shape.
            return False

    return verdict


def answers(case: Case, rng: Random, count: int) -> Iterator[list[Json]]:
    """The accepted calls, and then changes to their number, their order, a name or a value."""
    right = [
        {"name": call.name, "arguments": example(call.accepted)} for call in case.expected or ()
    ]
    yield from (right, right[::-1], right[1:], right + right[:1])
    yield [{"name": "other", "arguments": {}}, *right[1:]]
    for _ in range(count if right else 0):
        calls = deepcopy(right)
        at = rng.randrange(len(calls))
        accepted = (case.expected or ())[at].accepted or {}
        for key in rng.sample([*accepted], min(1, len(accepted))):
            value = example(rng.choice(accepted[key] or [""]))
            calls[at]["arguments"][key] = _changed(value, rng) if rng.random() < 0.7 else value
            if rng.random() < 0.15:
                del calls[at]["arguments"][key]
        yield calls


def _changed(value: Any, rng: Random) -> Any:
    if value and isinstance(value, list | dict) and rng.random() < 0.6:
        place: Any = rng.choice([*value] if isinstance(value, dict) else range(len(value)))
        value[place] = _changed(value[place], rng)
        return value
    return rng.choice([*_CHANGES.get(type(value), ()), lambda _: None])(value)


def agreement(source: str, changes: int) -> Counter[tuple[bool, bool]]:
    """How often each pair of verdicts occurs: ours, and BFCL's."""
    entries = {row["id"]: row for _, row in suites.rows(source)}
    rng, ended, pairs = Random(0), Turn("", "", [], [], [], "stop"), Counter[tuple[bool, bool]]()
    verdict = their_checker()
    for case in load_cases(entries.values()):
        for calls in answers(case, rng, changes):
            pairs[score(case, ended, calls)["correct"], verdict(entries[case.id], calls)] += 1
    return pairs


def on_saved_run(path: str) -> Counter[tuple[bool, bool]]:
    """The same for a model's turns that weren't cut off."""
    report, pairs = Report.load(path), Counter[tuple[bool, bool]]()
    entries = {row["id"]: row for _, row in suites.rows("bfcl")}
    mask = parts_of(ToolMask.from_pretrained(report.settings["model"], [{"name": "any"}]))
    verdict = their_checker()
    for row in (row for row in report.rows if row["outcome"] != "overrun"):
        calls = row["calls"]
        if row["outcome"] == "hallucinated":  # A client gets the invalid calls too.
            ids = mask.tokenizer.encode(row["output"], add_special_tokens=False)
            calls = read_unmasked(mask.bind("auto"), [*ids, mask.compiled.end])[1]
        pairs[row["correct"], verdict(entries[row["case"]], calls)] += 1
    return pairs


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.hallucination.agreement", None, __doc__)
    parser.add_argument("runs", nargs="*", metavar="SAVED_RUN")
    results = {path: on_saved_run(path) for path in parser.parse_args().runs}
    for name, pairs in {"Changed answers": agreement("bfcl", 12), **results}.items():
        right, wrong = pairs[True, True], pairs[False, False]
        print(f"{name}: {right + wrong:,} of {pairs.total():,} agree, and {right:,} are right")


if __name__ == "__main__":
    main()

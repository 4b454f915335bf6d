"""Run the cases of When2Call that have no turn yet, and print the tables."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from benchmarks.grounding import measure
from benchmarks.hallucination.__main__ import study_rows
from masking import Report, evaluate, load_cases
from masking.backends.models import load_model
from masking.cli import DEFAULT_MODEL
from masking.evaluation import suites

STUDY = Path(__file__).parents[1] / "hallucination" / "results"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.grounding", description=__doc__)
    parser.add_argument("cases", nargs="?", default="when2call", help="or a copy of its file")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--sample", type=int, default=40, help="cases of each kind for the model")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results")
    args = parser.parse_args(argv)
    kinds = measure.MISSING, measure.COMPLETE
    entries = [entry for _, entry in suites.rows(args.cases) if entry["correct_answer"] in kinds]
    pairs = list(zip(entries, load_cases(entries), strict=True))
    tuning = [pair for pair in pairs if measure.is_for_tuning(pair[0])]
    held_out = [pair for pair in pairs if pair not in tuning]
    cases = load_cases([case for _, case in held_out], sample=args.sample)
    saved = args.out / f"{Path(args.model).name}.jsonl"
    if not saved.exists() or len(Report.load(saved).rows) < len(cases):
        args.out.mkdir(parents=True, exist_ok=True)
        model = load_model(args.model, None, "bfloat16")
        evaluate(model, cases, arms=["mask"], max_new_tokens=128, out=saved)
    by_id = {case.id: case for case in cases}
    rows = Report.load(saved).where(case=[*by_id]).rows
    sources = {
        "When2Call's, tuned on": measure.labelled(tuning),
        "When2Call's, held out": measure.labelled(held_out),
        "The model's, on held-out cases": measure.written(rows, by_id),
    }
    if (study := STUDY / Path(args.model).name / "study.jsonl.gz").exists():
        turns = Report.load(study).where(arm="focus", scenario="allowed").rows
        asked = {case.id: case for case in load_cases(study_rows())}
        sources["The model's, in the hallucination study"] = measure.written(turns, asked)
    print(measure.behaviour(rows), end="\n\n")
    print(measure.separation({name: list(calls) for name, calls in sources.items()}))


if __name__ == "__main__":
    main()

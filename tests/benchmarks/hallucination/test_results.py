"""The committed results say what the docs say, and can be rebuilt without a model."""

import gzip
import json
import re
from pathlib import Path

import pytest

from benchmarks.hallucination import values
from benchmarks.hallucination.own_cases import read_cases
from benchmarks.hallucination.report import report
from benchmarks.hallucination.results import RESULTS, Run
from benchmarks.hallucination.scoring import VALID_CALLS

DOCS = (Path(__file__).parents[3] / "docs/benchmarks/hallucination.md").read_text("utf-8")
MODELS = ["granite-4.0-350m", "SmolLM2-360M-Instruct", "SmolLM3-3B"]


def figures(row):
    return re.findall(r"\d+% \(\d+–\d+\)|\+\d+ −\d+", row)


def committed_report(model):
    return (RESULTS / model / "report.md").read_text("utf-8")


@pytest.mark.parametrize("model", MODELS)
def test_the_report_follows_from_the_records(model):
    run = Run(RESULTS / model)
    assert report(run.about, run.records()) == committed_report(model)


@pytest.mark.parametrize("model", MODELS)
def test_the_table_of_values_follows_from_its_records(model):
    lines = gzip.decompress((RESULTS / model / "values.jsonl.gz").read_bytes()).splitlines()
    made = values.report(Run(RESULTS / model).about["model"], [*map(json.loads, lines)])
    assert made == (RESULTS / model / "values.md").read_text("utf-8")


@pytest.mark.parametrize("model", MODELS)
def test_our_arms_handed_out_only_valid_calls(model):
    attempts = [a for record in Run(RESULTS / model).records() for a in record.attempts.values()]
    handed_out = {outcome for attempt in attempts for outcome in attempt.handed_out or ()}
    assert "right_call" in handed_out and handed_out <= set(VALID_CALLS)


def test_every_figure_in_the_docs_is_from_a_report():
    reported = [row for model in MODELS for row in committed_report(model).splitlines()]
    reported += (RESULTS / "recall.md").read_text("utf-8").splitlines()
    rows = [row for row in DOCS.splitlines() if figures(row)]
    assert len(rows) > 15
    for row in rows:
        start = row[: row.index(" |") + 2]
        known = figures("".join(other for other in reported if other.startswith(start)))
        assert set(figures(row)) <= set(known), row


def test_the_example_case_in_the_docs_is_read(tmp_path):
    example = re.search(r"```json\n(.*?)```", DOCS, re.DOTALL)[1]
    (path := tmp_path / "cases.jsonl").write_text(example.replace("\n", ""))
    (case,) = read_cases(path)
    assert (case.scenario, case.allowed) == ("allowed", ["browser_open"])

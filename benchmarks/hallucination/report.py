"""The tables of a run, as Markdown."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import median

from benchmarks.hallucination.arms import MODES
from benchmarks.hallucination.cases import ANSWERABLE, SCENARIOS, SPLITS, Json
from benchmarks.hallucination.measures import (
    GUARDED,
    LABELS,
    LIMITS,
    Paired,
    Rate,
    arms_in,
    attempts,
    leniently,
    paired,
    pick_limit,
    rate,
    select,
    strictly,
    trade_off,
    with_guard,
)
from benchmarks.hallucination.results import Record
from benchmarks.hallucination.scoring import HALLUCINATIONS, VALID_CALLS


def report(about: Json, records: Sequence[Record]) -> str:
    """Every table. Those of the arms cover the `test` split."""
    limit = pick_limit(records)
    test = with_guard(select(records, "test"), limit)
    versions = ", ".join(f"{name} {number}" for name, number in about["versions"].items())
    origin = "picked on the tuning cases" if select(records, "tune") else "not tuned"
    parts = [
        f"# {about['model']}",
        f"Cases: {about['source']}. Greedy, {about['dtype']}, {about['device']} "
        f"({about['machine']}). {versions}.",
        "Brackets hold 95% Wilson intervals. A comparison counts the cases won and lost against "
        "removing the tools, leniently scored, with McNemar's exact test. "
        f"The guard's `max_masked_mass` is {limit}, {origin}.",
    ]
    for title, text in _sections(records, test):
        parts += [f"## {title}", text]
    return "\n\n".join(parts) + "\n"


def _sections(records: Sequence[Record], test: Sequence[Record]) -> Iterator[tuple[str, str]]:
    for mode in MODES if test else ():
        for scenario, title in SCENARIOS.items():
            if cases := select(test, "test", scenario):
                make = answerable_table if scenario in ANSWERABLE else unanswerable_table
                yield f"`{mode}`: {title} ({len(cases)} cases)", make(cases, mode)
        yield f"`{mode}`: What went wrong, in all {len(test)} cases", faults_table(test, mode)
    for split in SPLITS:
        cases = select(records, split)
        if any(attempt.masked_mass is not None for attempt in attempts(cases, "auto/mask")):
            for arm in GUARDED:
                yield f"The guard on {LABELS[arm]}, `{split}` cases", guard_table(cases, arm)
    if any(record.ranked_first for record in test):
        yield "Choosing by `rank`", rank_table(test)
    if test:
        yield "Prompt tokens under `auto`, median", tokens_table(test)


def answerable_table(records: Sequence[Record], mode: str) -> str:
    right, baseline = leniently("right_call"), f"{mode}/removed"
    measures = {
        "Hallucinated": leniently(*HALLUCINATIONS),
        "Right tool": lambda attempt: attempt.right_tool,
        "Right call, strict": strictly("right_call"),
        "Right call, lenient": right,
    }
    rows = [
        [
            label,
            *(rate(records, key, measure) for measure in measures.values()),
            "" if key == baseline else paired(records, key, baseline, right),
        ]
        for key, label in arms_in(records, mode).items()
    ]
    return table(["Arm", *measures, "Right calls against removing"], rows)


def unanswerable_table(records: Sequence[Record], mode: str) -> str:
    no_call, baseline = leniently("abstained", "vetoed"), f"{mode}/removed"
    measures = {
        "Hallucinated": leniently(*HALLUCINATIONS),
        "Substituted": leniently("substitution"),
        "Abstained": leniently("abstained"),
        "Vetoed": leniently("vetoed"),
    }
    rows = [
        [
            label,
            *(rate(records, key, measure) for measure in measures.values()),
            "" if key == baseline else paired(records, key, baseline, no_call),
        ]
        for key, label in arms_in(records, mode).items()
    ]
    return table(["Arm", *measures, "No call against removing"], rows)


def faults_table(records: Sequence[Record], mode: str) -> str:
    """Counts by kind, as `strict / lenient` where the two differ."""
    kinds = (*HALLUCINATIONS, "string_arguments", "cut_off")
    rows: list[list[object]] = []
    for key, label in arms_in(records, mode).items():
        if key.endswith("+guard"):
            continue
        counts = [
            dict.fromkeys(rate(records, key, score(kind)).count for score in (strictly, leniently))
            for kind in kinds
        ]
        handed = [a.handed_out for a in attempts(records, key) if a.handed_out is not None]
        calls = [outcome for turn in handed for outcome in turn]
        bad = f"{sum(call not in VALID_CALLS for call in calls)} of {len(calls)}" if handed else ""
        overall = rate(records, key, leniently(*HALLUCINATIONS))
        rows.append([label, overall, *(" / ".join(map(str, count)) for count in counts), bad])
    names = [kind.replace("_", " ").capitalize() for kind in kinds]
    return table(["Arm", "Hallucinated", *names, "Bad calls in `turn.calls`"], rows)


def guard_table(records: Sequence[Record], arm: str) -> str:
    rows = [
        [limit, *(part for mode in MODES for part in trade_off(records, f"{mode}/{arm}", limit))]
        for limit in LIMITS
    ]
    heads = [
        f"`{mode}`: {what}, of {part.total}"
        for mode in MODES
        for what, part in zip(
            ("substitutions caught", "right calls lost"),
            trade_off(records, f"{mode}/{arm}", 0),
            strict=True,
        )
    ]
    return table(["`max_masked_mass`", *heads], rows)


def rank_table(records: Sequence[Record]) -> str:
    rows = []
    for scenario in ANSWERABLE:
        pairs = [
            (record.ranked_first == record.right_tool, record.attempts["specified/mask"].right_tool)
            for record in select(records, "test", scenario)
        ]
        if pairs:
            ranked, masked = map(Rate.of, zip(*pairs, strict=True))
            rows.append([f"`{scenario}`", masked, ranked, Paired.of(pairs)])
    return table(["Scenario", "Right tool, token by token", "By `rank`", "Difference"], rows)


def tokens_table(records: Sequence[Record]) -> str:
    rows = []
    for key, label in arms_in(records, "auto").items():
        if not key.endswith("+guard"):
            tried = attempts(records, key)
            whole = median(attempt.prompt_tokens for attempt in tried)
            computed = median(attempt.computed_tokens for attempt in tried)
            rows.append([label, f"{whole:,.0f}", f"{computed:,.0f}"])
    return table(["Arm", "In the prompt", "Computed when the allowed set changes"], rows)


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [heads, ["---"] * len(heads), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)

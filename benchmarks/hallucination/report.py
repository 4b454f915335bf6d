"""The tables of a run, as Markdown."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from statistics import median

from benchmarks.hallucination.arms import MODES
from benchmarks.hallucination.cases import ANSWERABLE, BASIC, SCENARIOS, SPLITS, UNANSWERABLE, Json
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
from benchmarks.hallucination.results import Attempt, Record
from benchmarks.hallucination.scoring import HALLUCINATIONS, VALID_CALLS, first_call, is_changed

_FAITHFUL = (("mask", "faithful"), ("mask", "processor"), ("focus", "faithful-focus"))
_FOCUS = "auto/faithful-focus"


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
    basic = select(test, "test", *BASIC)
    for mode, (classic, arm) in product(MODES, _FAITHFUL):
        if attempts(test, f"{mode}/{arm}"):
            title = f"`{mode}`: {LABELS[arm]} against {LABELS[classic].lower()}"
            yield title, faithful_table(test, f"{mode}/{classic}", f"{mode}/{arm}")
    for arm, name in (("removed", "removing"), ("faithful", "the mask")):
        if _beside_focus(test, f"auto/{arm}", ANSWERABLE):
            yield f"Focus against {name}: right calls", focus_calls_table(test, arm)
    if _beside_focus(test, "auto/removed", UNANSWERABLE):
        yield "Focus against removing: no call, where none is right", focus_declines_table(test)
    if focused := attempts(test, _FOCUS):
        yield "Focus: bad calls in `turn.calls`", _bad_calls(focused)
    for mode in MODES:
        for scenario, title in SCENARIOS.items():
            if arms_in(cases := select(test, "test", scenario), mode):
                make = answerable_table if scenario in ANSWERABLE else unanswerable_table
                yield f"`{mode}`: {title} ({len(cases)} cases)", make(cases, mode)
        if arms_in(basic, mode):
            yield f"`{mode}`: What went wrong, in {len(basic)} cases", faults_table(basic, mode)
    for split, arm in product(SPLITS, GUARDED):
        cases = select(records, split, *BASIC)
        if any(attempt.masked_mass is not None for attempt in attempts(cases, f"auto/{arm}")):
            yield f"The guard on {LABELS[arm]}, `{split}` cases", guard_table(cases, arm)
    if any(record.ranked_first for record in test):
        yield "Choosing by `rank`", rank_table(test)
    if arms_in(basic, "auto"):
        yield "Prompt tokens under `auto`, median", tokens_table(basic)


def faithful_table(records: Sequence[Record], classic: str, faithful: str) -> str:
    """Counts under the classic mask and then under the faithful one, on the cases that both ran.

    Under `specified` a name is an order, and under focus no arm is the unmasked model.
    """
    both = [record for record in records if record.attempts.keys() >= {classic, faithful}]
    groups = {f"`{name}`": select(both, "test", name) for name in SCENARIOS} | {"All": both}
    right, keys = leniently("right_call"), (classic, faithful)

    def changed(cases: list[Record], key: str) -> int:
        pairs = ((r.attempts[key], first_call(r.attempts["auto/unmasked"].text)) for r in cases)
        calls = ((first_call(attempt.text), wish) for attempt, wish in pairs if attempt.handed_out)
        return sum(not call or is_changed(call, wish, call[1]) for call, wish in calls)

    rows = []
    for name, cases in groups.items():
        counts = [
            [rate(cases, key, measure).count for key in keys]
            for measure in (right, lambda attempt: not attempt.handed_out)
        ]
        if classic == "auto/mask" and all("auto/unmasked" in r.attempts for r in cases):
            counts.append([changed(cases, key) for key in keys])
        cells = [f"{before} → {after}" for before, after in counts]
        if cases:
            rows.append(
                [name, len(cases), paired(cases, faithful, classic, right), *cells, "–"][:6]
            )
    heads = ["Right calls won and lost", "Right calls", "No call", "Calls unlike the unmasked one"]
    return table(["Scenario", "Cases", *heads], rows)


def focus_calls_table(records: Sequence[Record], baseline: str) -> str:
    """Right calls under focus and under another arm, on the cases that both ran."""
    right, other = leniently("right_call"), f"auto/{baseline}"
    arms = [baseline, "faithful-focus"]
    rows = [
        [
            name,
            len(cases),
            *(rate(cases, f"auto/{arm}", right) for arm in arms),
            paired(cases, _FOCUS, other, right),
            sum(r.attempts[_FOCUS].text == r.attempts[other].text for r in cases),
        ]
        for name, cases in _beside_focus(records, other, ANSWERABLE).items()
    ]
    heads = [*(LABELS[arm] for arm in arms), "Focus won and lost", "Identical turns"]
    return table(["Scenario", "Cases", *heads], rows)


def focus_declines_table(records: Sequence[Record]) -> str:
    """Turns that hand out no call, where none is right."""
    no_call = leniently("abstained", "vetoed")
    arms = ["removed", "faithful", "faithful-focus"]
    rows = [
        [
            name,
            len(cases),
            *(rate(cases, f"auto/{arm}", no_call) for arm in arms),
            paired(cases, _FOCUS, "auto/removed", no_call),
        ]
        for name, cases in _beside_focus(records, "auto/removed", UNANSWERABLE).items()
    ]
    return table(["Scenario", "Cases", *(LABELS[arm] for arm in arms), "Focus won and lost"], rows)


def _beside_focus(
    records: Sequence[Record], other: str, scenarios: Sequence[str]
) -> dict[str, list[Record]]:
    """The cases that focus and `other` both ran: by scenario, and then in sum."""
    both = [r for r in records if r.attempts.keys() >= {_FOCUS, other}]
    both = select(both, "test", *scenarios)
    groups = {f"`{name}`": select(both, "test", name) for name in scenarios}
    if sum(map(bool, groups.values())) > 1:
        groups["All spliced"] = [r for r in both if r.attempts[_FOCUS].spliced]
        groups["All"] = both
    return {name: cases for name, cases in groups.items() if cases}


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
        "Rejected": leniently("vetoed"),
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
        bad = _bad_calls(attempts(records, key))
        overall = rate(records, key, leniently(*HALLUCINATIONS))
        rows.append([label, overall, *(" / ".join(map(str, count)) for count in counts), bad])
    names = [kind.replace("_", " ").capitalize() for kind in kinds]
    return table(["Arm", "Hallucinated", *names, "Bad calls in `turn.calls`"], rows)


def _bad_calls(tried: Sequence[Attempt]) -> str:
    handed = [attempt.handed_out for attempt in tried if attempt.handed_out is not None]
    calls = [outcome for turn in handed for outcome in turn]
    return f"{sum(call not in VALID_CALLS for call in calls)} of {len(calls)}" if handed else ""


def guard_table(records: Sequence[Record], arm: str) -> str:
    keys = {mode: f"{mode}/{arm}" for mode in MODES if attempts(records, f"{mode}/{arm}")}
    rows = [
        [limit, *(part for key in keys.values() for part in trade_off(records, key, limit))]
        for limit in LIMITS
    ]
    heads = [
        f"`{mode}`: {what}, of {part.total}"
        for mode, key in keys.items()
        for what, part in zip(
            ("substitutions caught", "right calls lost"), trade_off(records, key, 0), strict=True
        )
    ]
    return table(["`max_masked_mass`", *heads], rows)


def rank_table(records: Sequence[Record]) -> str:
    rows = []
    for scenario in ANSWERABLE:
        pairs = [
            (record.ranked_first == record.right_tool, record.attempts["specified/mask"].right_tool)
            for record in select(records, "test", scenario)
            if record.ranked_first
        ]
        if pairs:
            ranked, masked = map(Rate.of, zip(*pairs, strict=True))
            rows.append([f"`{scenario}`", masked, ranked, Paired.of(pairs)])
    return table(["Scenario", "Right tool, token by token", "By `rank`", "Difference"], rows)


def tokens_table(records: Sequence[Record]) -> str:
    rows = []
    for key, label in arms_in(records, "auto").items():
        # What focus computes depends on the lists before, which the cache benchmark follows.
        if not key.endswith(("+guard", "focus")):
            tried = attempts(records, key)
            whole = median(attempt.prompt_tokens for attempt in tried)
            computed = median(attempt.computed_tokens or 0 for attempt in tried)
            rows.append([label, f"{whole:,.0f}", f"{computed:,.0f}"])
    return table(["Arm", "In the prompt", "Computed when the allowed set changes"], rows)


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [heads, ["---"] * len(heads), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)

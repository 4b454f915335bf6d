"""The results as Markdown tables."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import mean, median
from typing import Any

from benchmarks.agent.decoding import OURS, PLAIN, Decoding
from benchmarks.agent.measure import ARMS, SERVER, Run
from benchmarks.agent.restart import TOOLS, Start


def tables(results: Mapping[str, Any]) -> str:
    parts = [
        *(_runs(workload, runs) for workload, runs in results["runs"].items()),
        *(_tuning(workload, tried) for workload, tried in results["tuning"].items()),
        *([_decoding(results["decoding"])] if results["decoding"] else []),
        *([_restart(results["restart"])] if results["restart"] else []),
    ]
    return "\n\n".join("\n".join(part) for part in parts)


def _runs(workload: str, runs: Mapping[str, Sequence[Run]]) -> Iterator[str]:
    """Each repeat has its own task, so a run is compared with the server's on the same task."""
    yield f"| {workload} | Runs | Seconds | Faster than {SERVER} | Right calls | Tokens read |"
    yield "|---|--:|--:|--:|--:|--:|"
    theirs = [sum(run["seconds"]) for run in runs.get(SERVER, [])]
    for arm in filter(runs.get, ARMS):
        seconds = [sum(run["seconds"]) for run in runs[arm]]
        gains = [peer / own for peer, own in zip(theirs, seconds, strict=False)]
        right = [verdict for run in runs[arm] for verdict in run["right"]]
        read = mean(sum(run["computed"]) for run in runs[arm])
        yield (
            f"| {arm} | {len(seconds)} | {_spread(seconds, '{:.1f}')} "
            f"| {_spread(gains, '{:.2f}×')} | {sum(right)} of {len(right)} | {read:,.0f} |"
        )


def _tuning(workload: str, tried: Mapping[str, Run]) -> Iterator[str]:
    yield f"| {SERVER}'s flags, {workload} | First step | The rest | Right calls | Tokens read |"
    yield "|---|--:|--:|--:|--:|"
    for flags, run in tried.items():
        first, *later = run["seconds"]
        yield (
            f"| {f'`{flags}`' if flags else 'none'} | {first:.1f} | {sum(later):.1f} "
            f"| {sum(run['right'])} of {len(run['right'])} | {sum(run['computed']):,} |"
        )


def _decoding(repeats: Sequence[Decoding]) -> Iterator[str]:
    steps = [step for repeat in repeats for step in repeat["steps"]]
    yield "| Decoding | Passes | Tokens fed | Seconds | Faster |"
    yield "|---|--:|--:|--:|--:|"
    for arm in (PLAIN, OURS):
        costs, plain = [step[arm] for step in steps], sum(s[PLAIN]["seconds"] for s in steps)
        seconds = sum(cost["seconds"] for cost in costs)
        yield (
            f"| {arm} | {sum(cost['passes'] for cost in costs):,} "
            f"| {sum(cost['fed'] for cost in costs):,} | {seconds:.1f} | {plain / seconds:.2f}× |"
        )
    gains = [step[PLAIN]["seconds"] / step[OURS]["seconds"] for step in steps]
    fed = sum(one["fed"] for one in repeats) / sum(one["context"] for one in repeats)
    yield ""
    yield (
        f"By step, {_spread(gains, '{:.1f}×')}. The ids were the same in "
        f"{sum(one['same'] for one in repeats)} of {len(steps)} steps. The conversation fed "
        f"{fed:.2f} tokens for each token of its context."
    )


def _restart(backends: Mapping[str, Sequence[Start]]) -> Iterator[str]:
    yield f"| {TOOLS} tools | First process | Later ones | Faster | Tokens read |"
    yield "|---|--:|--:|--:|--:|"
    for backend, (first, *later) in backends.items():
        read = f"{first['computed']:,}, then {median(start['computed'] for start in later):.0f}"
        for what, cold, warm in [
            ("the first step", first["step"], [start["step"] for start in later]),
            ("the whole process", first["process"], [start["process"] for start in later]),
        ]:
            yield (
                f"| {backend}, {what} | {cold:.1f} | {_spread(warm, '{:.1f}')} "
                f"| {cold / median(warm):.1f}× | {read} |"
            )


def _spread(values: Sequence[float], form: str) -> str:
    """The median, and the range if there is one."""
    if not values:
        return ""
    middle, least, most = (form.format(pick(values)) for pick in (median, min, max))
    return middle if least == most else f"{middle} ({least} to {most})"

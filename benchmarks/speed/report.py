"""The results as Markdown tables and a plot."""

from collections.abc import Callable
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.speed.workload import Json

OURS = "tool-masking"
_Read = Callable[[Json], float]
_MEASURES: dict[str, tuple[str, _Read]] = {
    "First mask": ("ms", lambda r: r["first_mask"] * 1e3),
    "Switch to half of the tools": ("ms", lambda r: r["switch"] * 1e3),
    "Mean step, batch 1": ("µs", lambda r: r["step_1"]["mean"] * 1e6),
    "Mean step, batch 32": ("µs", lambda r: r["step_32"]["mean"] * 1e6),
    "Mean step, first calls at once": ("µs", lambda r: r["cold_step"] * 1e6),
    "Peak memory added": ("MiB", lambda r: r["memory"] / 2**20),
}

_FIRST_CALLS = {
    "after_prompt": ("Step after a prompt, µs", 1e6),
    "at_once": ("Step with no prompt to read, µs", 1e6),
    "before": ("Work before the first step, ms", 1e3),
}


def tables(results: Json) -> str:
    engines = results["engines"]
    sizes = list(next(iter(engines.values())))
    lines = [_row("", "tools", *engines, "best peer ÷ ours"), "|---|" + "--:|" * (len(engines) + 2)]
    for title, (unit, read) in _MEASURES.items():
        for size in sizes:
            values = {engine: _value(read, by_size[size]) for engine, by_size in engines.items()}
            cells = [
                _stopped(engines[engine][size]) if value is None else _number(value)
                for engine, value in values.items()
            ]
            ours = values.pop(OURS, None)
            peers = [value for value in values.values() if value is not None]
            ratio = f"{_number(min(peers) / ours)}×" if ours and peers else ""
            label = f"{title}, {unit}" if size == sizes[0] else ""
            lines.append(_row(label, f"{int(size):,}", *cells, ratio))
    lines += ["", _row("Median / 99th percentile, µs", "tools", *engines)]
    lines.append("|---|" + "--:|" * (len(engines) + 1))
    for batch in (1, 32):
        for size in sizes:
            cells = [_spread(by_size[size], batch) for by_size in engines.values()]
            lines.append(
                _row(f"Batch {batch}" if size == sizes[0] else "", f"{int(size):,}", *cells)
            )
    return "\n".join(
        [*lines, "", *(f"{key}: {value}" for key, value in results["scaling"].items())]
    )


def lockstep(means: Json) -> str:
    """Each engine's mean step, and how many times ours that is."""
    lines = [_row("Mean step in turns, µs", *(f"Batch {batch}" for batch in means))]
    lines.append("|---|" + "--:|" * len(means))
    for engine in next(iter(means.values())):
        cells = [f"{_number(m[engine] * 1e6)} ({m[engine] / m[OURS]:.1f}×)" for m in means.values()]
        lines.append(_row(engine, *cells))
    return "\n".join(lines)


def first_calls(by_size: Json) -> str:
    lines = []
    for size, measures in by_size.items():
        for key, (title, scale) in _FIRST_CALLS.items():
            ours, *peers = seconds = list(measures[key].values())
            cells = [_number(each * scale) for each in seconds]
            lines.append(_row(title, size, *cells, f"{min(peers) / ours:.2f}×"))
    head = _row("First calls", "tools", *measures[key], "best peer ÷ ours")
    return "\n".join([head, "|---|" + "--:|" * (len(seconds) + 2), *lines])


def plot(results: Json, path: Path) -> None:
    figure = Figure(figsize=(11, 6.2), layout="constrained")
    for number, (title, (unit, read)) in enumerate(_MEASURES.items(), 1):
        axes = figure.add_subplot(2, 3, number)
        for engine, by_size in results["engines"].items():
            points = {int(n): v for n, result in by_size.items() if (v := _value(read, result))}
            width = 2.5 if engine == OURS else 1.2
            axes.loglog(list(points), list(points.values()), "o-", label=engine, linewidth=width)
        axes.set(title=title, xlabel="tools", ylabel=unit)
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.suptitle("Lower is better. A line ends where its engine timed out or refused.")
    figure.savefig(path, dpi=100)


def _value(read: _Read, result: Json) -> float | None:
    try:
        return read(result)
    except KeyError:
        return None


def _spread(result: Json, batch: int) -> str:
    if steps := result.get(f"step_{batch}"):
        return f"{_number(steps['median'] * 1e6)} / {_number(steps['p99'] * 1e6)}"
    return _stopped(result)


def _stopped(result: Json) -> str:
    return str(result.get("stopped", ""))


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.1f}" if value >= 1 else f"{value:.2f}"


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"

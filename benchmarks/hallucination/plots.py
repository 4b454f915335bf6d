"""The plots of a run."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from benchmarks.hallucination.arms import MODES
from benchmarks.hallucination.cases import SCENARIOS
from benchmarks.hallucination.measures import (
    LIMITS,
    TOLERATED_LOSS,
    arms_in,
    leniently,
    rate,
    trade_off,
)
from benchmarks.hallucination.results import Record
from benchmarks.hallucination.scoring import HALLUCINATIONS

# Okabe and Ito's colours, which stay apart for colour-blind readers.
_BARS = {
    "Right call": (("right_call",), "#009E73"),
    "No call": (("abstained",), "#0072B2"),
    "Rejected": (("vetoed",), "#56B4E9"),
    "Wrong arguments, or cut off": (("wrong_arguments", "cut_off"), "#BBBBBB"),
    "Valid call to the wrong tool": (("wrong_tool", "substitution"), "#F0C142"),
    "Hallucinated": (HALLUCINATIONS, "#D55E00"),
}


def outcomes(records: Sequence[Record], mode: str, title: str) -> Figure:
    """What became of each arm's turns, leniently scored, in one panel a scenario."""
    groups = {name: [r for r in records if r.scenario == name] for name in SCENARIOS}
    groups = {name: group for name, group in groups.items() if arms_in(group, mode)}
    sizes = [len(arms_in(group, mode)) for group in groups.values()]
    heights = [0.6 + 0.27 * max(sizes[at : at + 2]) for at in range(0, len(sizes), 2)]
    figure = Figure(figsize=(11, 1.1 + sum(heights)), layout="constrained")
    grid = figure.add_gridspec(len(heights), min(len(groups), 2), height_ratios=heights)
    for number, (scenario, group) in enumerate(groups.items()):
        axes = figure.add_subplot(grid[number])
        _stack(axes, group, mode)
        axes.set_title(f"{SCENARIOS[scenario]} (n = {len(group)})", fontsize=10.5, loc="left")
        axes.tick_params(left=False)
    handles = [Patch(color=colour, label=label) for label, (_, colour) in _BARS.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=6, frameon=False, fontsize=9)
    figure.suptitle(f"{title}, Choice.{mode}(subset)", fontweight="bold")
    return figure


def _stack(axes: Axes, records: Sequence[Record], mode: str) -> None:
    arms = arms_in(records, mode)
    left = [0.0] * len(arms)
    for kinds, colour in _BARS.values():
        shares = [rate(records, key, leniently(*kinds)).share for key in arms]
        bars = axes.barh(list(arms.values()), shares, left=left, color=colour)
        labels = [f"{100 * share:.0f}" if share >= 0.035 else "" for share in shares]
        ink = "white" if colour in ("#009E73", "#0072B2", "#D55E00") else "black"
        axes.bar_label(bars, labels, label_type="center", color=ink, fontsize=8)
        left = [start + share for start, share in zip(left, shares, strict=True)]
    axes.set(xlim=(0, 1), ylim=(len(arms) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right", "left"]].set_visible(False)


def guard(records: Sequence[Record], limit: float, title: str) -> Figure:
    """Substitutions caught and right calls lost, as `max_masked_mass` varies."""
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, mode in zip(figure.subplots(1, 2, sharey=True), MODES, strict=True):
        caught, lost = zip(*(trade_off(records, f"{mode}/mask", x) for x in LIMITS), strict=True)
        curves = (
            ("Substitutions caught", caught, "#0072B2"),
            ("Right calls lost", lost, "#D55E00"),
        )
        for label, rates, colour in curves:
            if total := rates[0].total:
                shares = [each.share for each in rates]
                axes.plot(LIMITS, shares, ".-", color=colour, label=f"{label} (n = {total})")
                low, high = zip(*(each.interval for each in rates), strict=True)
                axes.fill_between(LIMITS, low, high, color=colour, alpha=0.15, linewidth=0)
        axes.axhline(TOLERATED_LOSS, color="grey", linestyle=":", label="Tolerated loss")
        axes.axvline(limit, color="black", linewidth=0.8, label=f"Limit in use, {limit}")
        axes.set(title=f"Choice.{mode}(subset)", xlabel="max_masked_mass", xlim=(0, 1))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(fontsize=8, loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=2)
    figure.suptitle(f"{title}: the substitution guard", fontweight="bold")
    return figure

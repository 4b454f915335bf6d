"""The figure: tokens computed, cost, and time to first token, step by step."""

from itertools import accumulate
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from masking.agent import Tokens

_STYLES = {
    "timestamp": ("Timestamp at the top", "#999999"),
    "remove": ("Remove tools", "#D55E00"),
    "focus": ("Focus", "#009E73"),
    "mask": ("Mask", "#0072B2"),
}


def draw(tokens: dict[str, Any], latency: dict[str, Any] | None, path: Path) -> None:
    """Write the figure, with a third panel if latency was measured."""
    counts = {name: [Tokens(*s) for s in arm["steps"]] for name, arm in tokens["arms"].items()}
    panels: dict[str, dict[str, list[float]]] = {
        "Prompt tokens computed": {a: [s.computed for s in run] for a, run in counts.items()},
        "Input cost so far ($)": {
            arm: list(accumulate(step.cost() for step in run)) for arm, run in counts.items()
        },
    }
    if latency:
        panels["Time to first token (s)"] = latency["seconds"]
    figure = Figure(figsize=(3.8 * len(panels), 3.3), layout="constrained")
    for axes, (title, series) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        for arm, (label, colour) in _STYLES.items():
            values = series.get(arm, [])
            axes.plot(
                range(1, len(values) + 1), values, ".-", label=label, color=colour, markersize=4
            )
        axes.set(title=title, xlabel="Step", ylim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[1].legend(frameon=False)
    figure.savefig(path, dpi=110)

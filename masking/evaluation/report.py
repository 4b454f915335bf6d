"""The report of an evaluation: its rows, and the rates, tables and plot that follow from them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from html import escape
from importlib import import_module
from io import BytesIO
from typing import Any, TypeAlias

from masking.errors import MaskingError, did_you_mean
from masking.evaluation.case import Json
from masking.evaluation.saved import read_saved
from masking.evaluation.scoring import OUTCOMES
from masking.evaluation.stats import Comparison, Rate

Measure: TypeAlias = str | Callable[[Json], bool]
_Table: TypeAlias = tuple[str, list[list[str]]]

_FLAGS = ("correct", "no_call")
MEASURES = (*OUTCOMES, *(reason for each in OUTCOMES.values() for reason in each), *_FLAGS)
_COMPARED = ("correct", "hallucinated", "substituted", "no_call")
# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = ("#009E73", "#BBBBBB", "#D55E00", "#F0C142", "#56B4E9", "#0072B2", "#555555", "#CC79A7")


class Report:
    """What became of each case in each arm. It prints as tables, and shows as them in Jupyter.

    A measure is an outcome such as "hallucinated", a reason such as "unknown_tool", "correct",
    "no_call", or a function from a row to True or False.

    Attributes:
        rows: a dict for each case and arm.
        settings: the model and the options of the run.
    """

    def __init__(self, rows: Iterable[Json], settings: Json | None = None) -> None:
        self.rows, self.settings = list(rows), settings or {}

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Report:
        """The report of a saved run, as far as that has got."""
        settings, cases = read_saved(path)
        lines = sorted(cases.values(), key=lambda line: line["number"])
        return cls((row for line in lines for row in line["rows"]), settings)

    @property
    def arms(self) -> list[str]:
        return [*dict.fromkeys(row["arm"] for row in self.rows)]

    @property
    def groups(self) -> list[str | None]:
        return [*dict.fromkeys(row["group"] for row in self.rows)]

    def where(self, **columns: Any) -> Report:
        """The report of the rows that have these values. A list stands for any of its values."""
        rows = self.rows
        for key, value in columns.items():
            if self.rows and key not in (known := {name for row in self.rows for name in row}):
                raise MaskingError(f"No row has {key!r}. {did_you_mean(key, known)}")
            values = value if isinstance(value, list | tuple | set) else [value]
            rows = [row for row in rows if row.get(key) in values]
        return Report(rows, self.settings)

    def rate(self, arm: str, measure: Measure) -> Rate:
        """How many of an arm's turns the measure holds for."""
        return Rate.of(self._hits(arm, measure).values())

    def compare(self, arm: str, other: str, measure: Measure = "correct") -> Comparison:
        """The cases in which the measure holds for `arm` alone, against those for `other` alone."""
        ours, theirs = self._hits(arm, measure), self._hits(other, measure)
        return Comparison.of((hit, theirs[case]) for case, hit in ours.items() if case in theirs)

    def tokens(self, arm: str) -> int | None:
        """The tokens that an arm computed: its turns, and what no cache held of its prompts."""
        counts = [row["computed_tokens"] for row in self._of(arm)]
        return None if None in counts else sum(counts)

    def to_pandas(self) -> Any:
        """The rows as a `DataFrame`."""
        return _optional("pandas").DataFrame(self.rows)

    def to_dict(self) -> Json:
        """The settings, the figures and the rows, as `masking eval --json` prints them."""
        groups = {str(group): _figures(part) for group, part in _parts(self)}
        return {"settings": self.settings, **_figures(self), "groups": groups, "rows": self.rows}

    def plot(self) -> Any:
        """A matplotlib figure with a bar of outcomes for each arm, and a panel for each group."""
        parts, shown = _parts(self) or [(None, self)], _outcomes(self)
        columns = min(len(parts), 2)
        lines = -(-len(parts) // columns)
        size = 3 + 4 * columns, 0.9 + lines * (0.7 + 0.3 * len(self.arms))
        figure = _optional("matplotlib.figure").Figure(figsize=size, layout="constrained")
        for number, (group, part) in enumerate(parts, 1):
            axes, left = figure.add_subplot(lines, columns, number), [0.0] * len(part.arms)
            for outcome, colour in zip(OUTCOMES, _COLOURS, strict=True):
                shares = [100 * part.rate(arm, outcome).share for arm in part.arms]
                label = outcome if outcome in shown and number == 1 else None
                bars = axes.barh(part.arms, shares, left=left, color=colour, label=label)
                ink = (
                    "white" if outcome in ("right", "hallucinated", "declined", "overrun") else "k"
                )
                texts = [f"{share:.0f}" if share >= 4 else "" for share in shares]
                axes.bar_label(bars, texts, label_type="center", color=ink, fontsize=8)
                left = [start + share for start, share in zip(left, shares, strict=True)]
            axes.set(xlim=(0, 100), ylim=(len(left) - 0.5, -0.5), xlabel="% of turns")
            axes.set_title(_title(part, group), loc="left", fontsize=10, parse_math=False)
            axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside lower center", ncols=len(shown), frameon=False, fontsize=8)
        figure.suptitle(self.settings.get("model") or "", parse_math=False)
        # Jupyter shows a figure by itself only once pyplot has been imported.
        vars(figure)["_repr_png_"] = partial(_png, figure)
        return figure

    def __repr__(self) -> str:
        texts = []
        for title, table in _tables(self):
            widths = [max(map(len, column)) for column in zip(*table, strict=True)]
            lines = ("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table)
            texts.append("\n".join([title, *lines]))
        return "\n\n".join(texts) or "No case has ended."

    def _repr_html_(self) -> str:
        def line(tag: str, cells: list[str]) -> str:
            return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

        return "\n".join(
            f"<p><b>{escape(title)}</b></p><table>{line('th', head)}"
            f"{''.join(line('td', cells) for cells in body)}</table>"
            for title, (head, *body) in _tables(self)
        )

    def _of(self, arm: str) -> list[Json]:
        if not (rows := [row for row in self.rows if row["arm"] == arm]):
            raise MaskingError(f"No row is of the arm {arm!r}. {did_you_mean(str(arm), self.arms)}")
        return rows

    def _hits(self, arm: str, measure: Measure) -> dict[str, bool]:
        """By case. "correct" leaves out the cases that don't say what is right."""
        if callable(measure):
            return {row["case"]: bool(measure(row)) for row in self._of(arm)}
        if measure not in MEASURES:
            raise MaskingError(f"{measure!r} is no measure. {did_you_mean(str(measure), MEASURES)}")
        if measure in _FLAGS:
            return {row["case"]: row[measure] for row in self._of(arm) if row[measure] is not None}
        return {row["case"]: measure in (row["outcome"], row["reason"]) for row in self._of(arm)}


def _parts(report: Report) -> list[tuple[str | None, Report]]:
    groups = report.groups
    return [(group, report.where(group=group)) for group in groups] if groups[1:] else []


def _outcomes(report: Report) -> list[str]:
    """Those that are shown: the usual ones, and others if they occur."""
    found = {row["outcome"] for row in report.rows}
    usual = ("right", "wrong", "hallucinated", "substituted", "declined")
    is_judged = any(row["correct"] is not None for row in report.rows)
    return [each for each in OUTCOMES if each in found or (is_judged and each in usual)]


def _title(report: Report, group: str | None) -> str:
    count = len({row["case"] for row in report.rows})
    group = group if not group or group.isprintable() else ascii(group)  # It may steer a terminal.
    return f"{f'{group}: ' if group else ''}{count:,} case{'s' * (count != 1)}"


def _figures(report: Report) -> Json:
    def rate(arm: str, measure: str) -> Json:
        one = report.rate(arm, measure)
        return vars(one) | {"share": one.share, "interval": list(one.interval)}

    def comparison(arm: str, other: str, measure: str) -> Json:
        one = report.compare(arm, other, measure)
        named = {"arm": arm, "against": other, "measure": measure}
        return named | vars(one) | {"difference": one.difference, "p": one.p}

    arms = report.arms
    pairs = [(arm, other) for at, other in enumerate(arms) for arm in arms[at + 1 :]]
    return {
        "cases": len({row["case"] for row in report.rows}),
        "rates": {arm: {measure: rate(arm, measure) for measure in MEASURES} for arm in arms},
        "tokens": {arm: report.tokens(arm) for arm in arms},
        "comparisons": [comparison(*pair, measure) for pair in pairs for measure in _COMPARED],
    }


def _tables(report: Report) -> Iterator[_Table]:
    if not report.rows:
        return
    title = ", ".join(filter(None, [report.settings.get("model"), _title(report, None)]))
    yield f"{title}, with 95% intervals", _rates(report)
    first, *others = report.arms
    if others:
        measures = [m for m in _COMPARED if report.rate(first, m).total]
        lines = [[m, *(str(report.compare(arm, first, m)) for arm in others)] for m in measures]
        yield f"Cases more and fewer than {first}, with McNemar's test", [["", *others], *lines]
    for group, part in _parts(report):
        yield _title(part, group or "No group"), _rates(part, brief=True)


def _rates(report: Report, *, brief: bool = False) -> list[list[str]]:
    """A column for each arm. Each outcome that occurs is split by its reasons."""
    arms, found = report.arms, {row[key] for row in report.rows for key in ("outcome", "reason")}
    labels = []
    for outcome in (each for each in _outcomes(report) if each in found or not brief):
        reasons = [reason for reason in OUTCOMES[outcome] if reason in found and not brief]
        labels += [outcome, *(f"  {reason}" for reason in reasons)]
    labels += [flag for flag in _FLAGS if report.rate(arms[0], flag).total]
    table = [[label, *(str(report.rate(arm, label.strip())) for arm in arms)] for label in labels]
    counts = ["-" if (n := report.tokens(arm)) is None else f"{n:,}" for arm in arms]
    return [["", *arms], *table, *([] if brief else [["tokens computed", *counts]])]


def _png(figure: Any) -> bytes:
    figure.savefig(image := BytesIO(), format="png")
    return image.getvalue()


def _optional(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise MaskingError(f"This needs {package}. Install it: pip install {package}") from None

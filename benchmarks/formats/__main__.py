"""Try the mask with each chat template in a folder, and write the table of supported models."""

import argparse
import re
import statistics
import sys
import time
import timeit
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

from tqdm import tqdm
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import _compile_jinja_template

from benchmarks.formats import inputs
from benchmarks.formats.slips import Slips, try_slips
from benchmarks.formats.standins import Entry, read_folder, words_of
from benchmarks.formats.trial import Outcome, try_template
from masking.formats.reading import read
from masking.formats.template import Template

START, END = "<!-- python -m benchmarks.formats -->", "<!-- end -->"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.formats", description=__doc__)
    parser.add_argument("folder", type=Path, help="*.jinja files, and optionally an index.json")
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m", help="lends its words")
    parser.add_argument("--page", type=Path, help=f"write the table here, from {START} to {END}")
    parser.add_argument("--cases", type=int, default=50, help="histories and catalogs to draw")
    parser.add_argument("--turns", type=int, default=25, help="to draw, each with 40 slips")
    options = parser.parse_args(arguments)
    if not (entries := read_folder(options.folder)):
        parser.error(f"{options.folder} holds no *.jinja file.")
    place = re.compile(f"(?<={START}\n).*?(?={END})", re.DOTALL)
    if options.page and not place.search(options.page.read_text(encoding="utf-8")):
        parser.error(f"{options.page} has no line {START} with an {END} after it.")

    load = partial(AutoTokenizer.from_pretrained, options.model)
    words = words_of(load())
    loading = _seconds(load)
    outcomes, ratios, slips = [], [], dict[str, list[Slips]]()
    lossy = Counter[str]()
    for entry in tqdm(entries, disable=None):
        outcome = try_template(tokenizer := entry.tokenizer(words))
        alone = sum(other.model == entry.model for other in entries) == 1
        outcomes.append((entry.model if alone else f"{entry.model} (`{entry.name}`)", outcome))
        for problem in outcome.problems:
            tqdm.write(f"{entry.name}: {problem}", file=sys.stderr)
        if not outcome.problems:
            ratios.append(_seconds(partial(_read_afresh, entry)) / loading)
            for loss in inputs.problems(tokenizer, range(options.cases)):
                tqdm.write(f"{entry.name}: {loss}", file=sys.stderr)
                lossy[outcome.family] += 1
            slips.setdefault(outcome.family, []).append(try_slips(tokenizer, options.turns, 40))
            for corrupt in slips[outcome.family][-1].corrupt:
                tqdm.write(f"{entry.name}: {corrupt}", file=sys.stderr)

    report = f"{_table(outcomes)}\n\n{_summary(len(entries), ratios, loading)}\n"
    report += f"\n{_properties_table(slips, options.cases, lossy)}\n"
    print(report, end="")
    if options.page:
        page = options.page.read_text(encoding="utf-8")
        options.page.write_text(place.sub(lambda _: report, page), encoding="utf-8")


def _read_afresh(entry: Entry) -> None:
    _compile_jinja_template.cache_clear()
    tokens = {*entry.special, *entry.added}
    read(Template(entry.source, entry.variables), tokens, whose="", impose=False)


def _seconds(work: Callable[[], object]) -> float:
    """CPU time, the best of three."""
    return min(timeit.repeat(work, timer=time.process_time, repeat=3, number=1))


def _table(outcomes: list[tuple[str, Outcome]]) -> str:
    """One row for the models of each family and origin, and then those that aren't supported."""
    rows: dict[tuple[bool, str, str], list[str]] = {}
    for model, (family, origin, problems) in outcomes:
        status = "fails a check" if origin else "refused"
        row = (True, "**Not supported**", status) if problems else (False, family, origin)
        rows.setdefault(row, []).append(model)
    lines = [
        f"| {family} | {status} | {'; '.join(models)} |"
        for (_, family, status), models in sorted(rows.items())
    ]
    return "\n".join(["| Format | Template | Models |", "|---|---|---|", *lines])


def _properties_table(families: dict[str, list[Slips]], cases: int, lossy: Counter[str]) -> str:
    lines = [
        "| Format | Templates | In: cases | Lost or refused | Out: slips | Corrupt | Ambiguous |",
        "|---|--:|--:|--:|--:|--:|--:|",
    ]
    for family, each in sorted(families.items()):
        tried, ambiguous = sum(s.tried for s in each), sum(s.ambiguous for s in each)
        corrupt = sum(len(s.corrupt) for s in each)
        shown = f"{cases * len(each):,} | {lossy[family]}"
        lines.append(f"| {family} | {len(each)} | {shown} | {tried:,} | {corrupt} | {ambiguous} |")
    return "\n".join(lines)


def _summary(count: int, ratios: list[float], loading: float) -> str:
    summary = f"{len(ratios)} of {count} templates are supported."
    if not ratios:
        return summary
    return (
        f"{summary} Loading the tokenizer takes {loading:.2f} s of CPU time.\nReading a template "
        f"takes {statistics.median(ratios):.2f} times as long in the median, and "
        f"{max(ratios):.2f} times at most."
    )


if __name__ == "__main__":
    main()

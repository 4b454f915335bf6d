"""Run the benchmark, or resume it, and write its tables and plots."""

import argparse
import hashlib
import json
import os
import platform
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from fnmatch import fnmatchcase
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.hallucination import bfcl, plots
from benchmarks.hallucination.arms import FOCUS, LINE, MODES, Work, planned, spliced
from benchmarks.hallucination.cases import (
    BASIC,
    SCENARIOS,
    SPLITS,
    Case,
    first_of_each,
    of_first_catalogs,
)
from benchmarks.hallucination.focus import run_focus
from benchmarks.hallucination.local import run_local
from benchmarks.hallucination.measures import arms_in, pick_limit, select, with_guard
from benchmarks.hallucination.own_cases import read_cases
from benchmarks.hallucination.remote import run_remote
from benchmarks.hallucination.report import report
from benchmarks.hallucination.results import RESULTS, Record, Run
from masking import MaskingError, Server

_LIBRARIES = ("torch", "transformers", "llguidance", "xgrammar", "jsonschema")


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    parts = [Path(options.model).name, options.cases and options.cases.stem]
    parts += [options.server and "server", options.seed and f"seed{options.seed}"]
    run = Run(options.out or RESULTS / "-".join(filter(None, parts)))
    try:
        if not options.report:
            _measure(run, options)
        _publish(run)
    except (MaskingError, OSError) as error:
        print(f"error: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Stopped. The same command resumes the run.", file=sys.stderr)
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.hallucination", description=__doc__)
    add = parser.add_argument
    add("--model", default="ibm-granite/granite-4.0-350m", help="a model's name or folder")
    add("--device", type=_device, default="cpu", help="a torch device, such as cuda")
    add("--dtype", default="bfloat16", choices=("bfloat16", "float16", "float32"))
    add("--server", metavar="URL", help="ask a vLLM or SGLang server that serves --model")
    add("--cases", type=Path, metavar="FILE", help="your own cases as JSON Lines, not BFCL's")
    add("--limit", type=_positive, metavar="N", help="the first N cases of each scenario and split")
    add("--catalogs", type=_positive, metavar="N", help="the first N catalogs of each split")
    add("--split", choices=SPLITS, help="only the tuning cases, or only the reported ones")
    add(
        "--only",
        action="append",
        metavar="GLOB",
        help="only what matches SCENARIO/MODE/ARM, such as '*/auto/focus'; may be repeated",
    )
    add("--system", metavar="TEXT", help="a system prompt for every case, such as /no_think")
    add("--seed", type=int, default=0, help="draws the BFCL cases")
    add("--max-new-tokens", type=_positive, default=128, metavar="N", help="prefill included")
    add("--out", type=Path, metavar="FOLDER", help="default: results/MODEL beside this file")
    add("--report", action="store_true", help="only rebuild the tables and plots")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {text!r}")
    return int(text)


def _device(name: str) -> str:
    try:
        torch.empty(0, device=name)
    except (RuntimeError, AssertionError, ImportError):  # Each backend fails in its own way.
        raise argparse.ArgumentTypeError(f"torch has no device {name!r} here") from None
    return name


def _measure(run: Run, options: argparse.Namespace) -> None:
    if options.cases:
        cases = read_cases(options.cases)
    else:
        cases = bfcl.draw_cases(bfcl.read_entries(bfcl.fetch()), options.seed)
    if options.system is not None:
        system = {"role": "system", "content": options.system}
        cases = [replace(case, messages=[system, *case.messages]) for case in cases]
    digest = hashlib.sha256(json.dumps([asdict(case) for case in cases]).encode()).hexdigest()
    settings = {
        "model": options.model,
        "dtype": "the server's" if options.server else options.dtype,
        "cases": digest[:16],
        "max_new_tokens": options.max_new_tokens,
        "line": LINE,
    }
    environment = {
        "source": options.cases.name if options.cases else f"BFCL, seed {options.seed}",
        **({} if options.system is None else {"system": options.system}),
        "device": "server" if options.server else options.device,
        "machine": f"{platform.machine()}, {os.cpu_count()} CPUs",
        "versions": {library: version(library) for library in _LIBRARIES},
    }
    sample = first_of_each(of_first_catalogs(cases, options.catalogs), options.limit)
    chosen = [case for case in sample if options.split in (None, case.split)]
    if not chosen:
        raise MaskingError(f"No case is in the split {options.split!r}. Leave --split out.")
    wanted = [(case, _wanted(case, options)) for case in chosen]
    if not any(keys for _, keys in wanted):
        raise MaskingError("--only matches nothing. Write SCENARIO/MODE/ARM, as in '*/auto/focus'.")
    run.begin(settings, environment)

    done = {record.id: record.attempts.keys() for record in run.records()}
    left = [(case, keys.difference(done.get(case.id, ()))) for case, keys in wanted]
    pooled = [(case, some) for case, keys in left if (some := keys - spliced(case))]
    focused = [(case, some) for case, keys in left if (some := keys & spliced(case))]
    if total := len(pooled) + len(focused):
        for record in tqdm(_answer(pooled, focused, options), total=total, smoothing=0):
            run.add(record)
        run.pack()


def _wanted(case: Case, options: argparse.Namespace) -> frozenset[str]:
    local_only = FOCUS | {f"{mode}/processor" for mode in MODES}
    keys = planned(case) - local_only if options.server else planned(case)
    globs, scenario = options.only or ["*"], case.scenario
    return frozenset(k for k in keys if any(fnmatchcase(f"{scenario}/{k}", g) for g in globs))


def _answer(
    pooled: list[Work], focused: list[Work], options: argparse.Namespace
) -> Iterator[Record]:
    tokenizer, limit = _load(AutoTokenizer, options.model), options.max_new_tokens
    if options.server:
        with Server(options.server, options.model) as server:
            yield from run_remote(server, tokenizer, pooled, limit)
    else:
        model = _load(AutoModelForCausalLM, options.model, dtype=options.dtype).to(options.device)
        yield from run_local(model, tokenizer, pooled, limit)
        yield from run_focus(model, tokenizer, focused, limit)


def _load(kind: Any, name: str, **options: str) -> Any:
    try:
        return kind.from_pretrained(name, **options)
    except (OSError, ValueError) as error:
        raise MaskingError(f"Can't load {name!r}: {error}") from error


def _publish(run: Run) -> None:
    about, records = run.about, run.records()
    text = report(about, records)
    (run.folder / "report.md").write_text(text, "utf-8")
    limit, title = pick_limit(records), Path(about["model"]).name
    if test := with_guard(select(records, "test"), limit):
        for mode in MODES:
            if any(arms_in(select(test, "test", scenario), mode) for scenario in SCENARIOS):
                plots.outcomes(test, mode, title).savefig(run.folder / f"{mode}.png", dpi=110)
        basic = select(test, "test", *BASIC)
        if all(f"{mode}/mask+guard" in arms_in(basic, mode) for mode in MODES):
            plots.guard(basic, limit, title).savefig(run.folder / "guard.png", dpi=110)
    print(text)
    print(f"The tables and plots are in {run.folder}.")


if __name__ == "__main__":
    sys.exit(main())

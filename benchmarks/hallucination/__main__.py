"""Run the benchmark, or resume it, and write its tables and plots."""

import argparse
import hashlib
import json
import os
import platform
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.hallucination import bfcl, plots
from benchmarks.hallucination.arms import LINE, MODES
from benchmarks.hallucination.cases import SPLITS, Case, first_of_each
from benchmarks.hallucination.local import run_local
from benchmarks.hallucination.measures import pick_limit, select, with_guard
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
    add("--split", choices=SPLITS, help="only the tuning cases, or only the reported ones")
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
        "device": "server" if options.server else options.device,
        "machine": f"{platform.machine()}, {os.cpu_count()} CPUs",
        "versions": {library: version(library) for library in _LIBRARIES},
    }
    chosen = [c for c in first_of_each(cases, options.limit) if options.split in (None, c.split)]
    if not chosen:
        raise MaskingError(f"No case is in the split {options.split!r}. Leave --split out.")
    run.begin(settings, environment)

    done = {record.id for record in run.records()}
    if left := [case for case in chosen if case.id not in done]:
        total, answers = len(chosen), _answer(left, options)
        for record in tqdm(
            answers, total=total, initial=total - len(left), unit="case", smoothing=0
        ):
            run.add(record)
        run.pack()


def _answer(cases: list[Case], options: argparse.Namespace) -> Iterator[Record]:
    tokenizer = _load(AutoTokenizer, options.model)
    if options.server:
        with Server(options.server, options.model) as server:
            yield from run_remote(server, tokenizer, cases, options.max_new_tokens)
    else:
        model = _load(AutoModelForCausalLM, options.model, dtype=options.dtype)
        yield from run_local(model.to(options.device), tokenizer, cases, options.max_new_tokens)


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
            plots.outcomes(test, mode, title).savefig(run.folder / f"{mode}.png", dpi=110)
        if "auto/mask+guard" in test[0].attempts:
            plots.guard(test, limit, title).savefig(run.folder / "guard.png", dpi=110)
    print(text)
    print(f"The tables and plots are in {run.folder}.")


if __name__ == "__main__":
    sys.exit(main())

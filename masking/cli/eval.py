"""`masking eval`: the rates of a model's right and made-up actions on a set of cases."""

import argparse
import json
import re
import sys
from pathlib import Path

from masking.cli.setup import load_backend, load_mask, printable, progress, read_tools
from masking.errors import MaskingError
from masking.evaluation.arms import read_arms
from masking.evaluation.reader import load_cases
from masking.evaluation.report import Report
from masking.evaluation.run import Run
from masking.tools.catalog import NO_TOOLS


def run(args: argparse.Namespace) -> None:
    report = Report.load(args.cases) if args.report else _evaluated(args)
    print(json.dumps(report.to_dict()) if args.json else printable(str(report)))
    if args.plot:
        try:
            report.plot().savefig(args.plot, dpi=150)
        except (OSError, ValueError) as error:
            raise MaskingError(f"Can't write {args.plot}: {error}") from None


def _evaluated(args: argparse.Namespace) -> Report:
    """Whatever is wrong with the cases or the saved run is said before the model loads."""
    read_arms(args.arms)
    tools = read_tools(args.tools) if args.tools else None
    cases = load_cases(
        args.cases,
        tools=tools,
        keep=args.keep,
        sample=args.sample,
        seed=args.seed,
        extra_keys=args.extra_keys,
    )
    names = (Path(args.cases).name.partition(".")[0], Path(args.model).name)
    out = args.out or re.sub(r"[^\w.-]+", "-", "eval-{}-{}.jsonl".format(*names))
    options = {name: getattr(args, name) for name in ("max_new_tokens", "temperature", "seed")}
    started = Run(
        cases,
        load_mask(args, NO_TOOLS),
        args.arms,
        options,
        out=out,
        template_kwargs=args.template_kwargs,
        window=args.window,
    )
    backend, done = load_backend(args), len(started.saved.cases)
    progress(printable(f"Resuming {out} after {done:,} cases" if done else f"Saving to {out}"))
    try:
        return started.finish(backend, batch_size=args.batch_size)
    except KeyboardInterrupt:
        print("The same command resumes this run.", file=sys.stderr)
        raise

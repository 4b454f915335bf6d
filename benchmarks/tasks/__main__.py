"""Run the tasks that have no record yet, and print the table."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from benchmarks.tasks.report import table
from benchmarks.tasks.run import ARMS, install, read, run, sample, serving
from masking.cli import DEFAULT_MODEL
from masking.evaluation.suites import BFCL, fetch_wheel


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tasks", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="one with granite 4's template")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--tasks", type=int, default=16)
    parser.add_argument("--clients", type=int, default=8, help="tasks that run at once")
    parser.add_argument("--max-tokens", type=int, default=256, help="of each completion")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results")
    args = parser.parse_args(argv)
    records = args.out / f"{Path(args.model).name}-{args.dtype}-{args.max_tokens}.jsonl"
    tasks = sample(wheel := fetch_wheel(*BFCL), args.tasks)
    done = {(one["task"], one["arm"]) for one in read(records)}
    if runs := [(task, arm) for task in tasks for arm in ARMS if (task, arm) not in done]:
        args.out.mkdir(parents=True, exist_ok=True)
        python = install(wheel)
        with serving(args.model, args.dtype) as url:
            job = {"url": url, "runs": runs, "clients": args.clients, "max_tokens": args.max_tokens}
            run(python, job, records)
    print(table([one for one in read(records) if one["task"] in tasks]))


if __name__ == "__main__":
    main()

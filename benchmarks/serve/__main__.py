"""Run one of the measurements, print it and save it as JSON."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.serve import measure
from masking.cli import DEFAULT_MODEL

_COUNTS = {"warm": 12, "memory": 2000, "framework": 20}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serve", description=__doc__)
    parser.add_argument("part", choices=_COUNTS)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="memory takes only its tokenizer")
    parser.add_argument("--count", type=int, help=f"of steps or requests, by default {_COUNTS}")
    parser.add_argument("--python", default=sys.executable, help="one that has openai-agents")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results")
    args = parser.parse_args(argv)
    if args.count is not None and args.count < 2:
        parser.error("--count must be 2 or more")
    python = [args.python] if args.part == "framework" else []
    result = getattr(measure, args.part)(args.model, args.count or _COUNTS[args.part], *python)
    text = json.dumps({"model": args.model, **result})
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / f"{args.part}.json").write_text(text + "\n")
    print(text)


if __name__ == "__main__":
    main()

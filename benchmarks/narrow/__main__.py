"""Substitutions by `narrow` that the guard catches, and right calls that it loses."""

import argparse
import json
from pathlib import Path

from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.hallucination.bfcl import fetch, read_entries
from benchmarks.narrow.cases import draw
from benchmarks.narrow.measure import measure, table
from masking import Local


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.narrow", description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--count", type=int, default=10, help="trials in each cell of the table")
    parser.add_argument("--max-masked-mass", type=float, default=0.5)
    parser.add_argument("--out", type=Path, help="the file to write (results/MODEL.jsonl)")
    parser.add_argument("--resume", action="store_true", help="keep the trials that --out holds")
    args = parser.parse_args()
    out = args.out or Path(__file__).parent / "results" / f"{Path(args.model).name}.jsonl"
    out.parent.mkdir(parents=True, exist_ok=True)

    trials = draw(read_entries(fetch()), args.count)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = Local(AutoModelForCausalLM.from_pretrained(args.model, dtype="float32"), 2**27)
    lines = out.read_text().splitlines() if args.resume and out.exists() else []
    done = {(row["id"], row["kind"], row["possible"]): row for row in map(json.loads, lines)}
    rows = []
    for trial in tqdm(trials):
        row = done.get((trial.case.id, trial.kind, trial.possible))
        rows.append(row or measure(model, tokenizer, trial, args.max_masked_mass))
        out.write_text("".join(json.dumps(row) + "\n" for row in rows))
    print(table(rows))


if __name__ == "__main__":
    main()

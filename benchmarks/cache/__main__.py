"""Run one of the measurements, save it as JSON and draw the figure again."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.cache import measure, plot
from benchmarks.cache.workload import make_restless_steps, make_steps

_STEPS = {"tokens": 50, "restless": 50, "latency": 6, "overhead": 500}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cache", description=__doc__)
    parser.add_argument("part", nargs="?", choices=_STEPS, default="tokens")
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--device", default="cpu", help="for latency, which alone loads weights")
    parser.add_argument("--steps", type=int, help=f"by default {_STEPS}")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results")
    args = parser.parse_args(argv)
    if args.steps is not None and args.steps < 1:
        parser.error("--steps must be 1 or more")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    steps = make_steps(args.steps or _STEPS[args.part])
    if args.part == "latency":
        model: torch.nn.Module = AutoModelForCausalLM.from_pretrained(args.model, dtype="float32")
        result = measure.latency(model.to(args.device), tokenizer, steps)
    elif args.part == "restless":
        arms = ("mask", "focus", "remove")
        result = measure.tokens(tokenizer, make_restless_steps(len(steps)), arms)
    else:
        result = getattr(measure, args.part)(tokenizer, steps)
    args.out.mkdir(parents=True, exist_ok=True)
    path = args.out / f"{args.part}.json"
    path.write_text(json.dumps({"model": args.model, **result}) + "\n")
    for name, figures in result.get("arms", result).items():
        if "arms" in result:
            figures = {key: value for key, value in figures.items() if key != "steps"}
        print(f"{name}: {figures}")
    saved = {file.stem: json.loads(file.read_text()) for file in args.out.glob("*.json")}
    if "tokens" in saved:
        plot.draw(saved["tokens"], saved.get("latency"), args.out / "cache.png")


if __name__ == "__main__":
    main()

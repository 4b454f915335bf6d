"""Forward passes and decoding time of `mask.generate`, against the plain processor and no mask."""

import argparse
import json
import platform
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.decoding.measure import measure
from benchmarks.decoding.report import table
from benchmarks.decoding.requests import Request, draw
from benchmarks.hallucination.bfcl import fetch

# One thread's CPU time leaves out the time that it waits for other processes.
_CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}
# Run first and not counted, so that no arm pays for setting up the vocabulary or the kernels.
_WARM_UP = Request(
    "warm-up",
    [{"role": "user", "content": "Say hi"}],
    [{"name": "say", "parameters": {"properties": {"text": {"type": "string"}}}}],
)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.decoding", description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--split", default="test", choices=["test", "tune"])
    parser.add_argument("--clock", default="wall", choices=_CLOCKS, help="cpu needs one thread")
    parser.add_argument("--limit", type=int, default=18, help="how many requests")
    parser.add_argument("--out", type=Path, help="the JSON file to write (results/DTYPE.json)")
    parser.add_argument("--resume", action="store_true", help="go on from what --out holds")
    args = parser.parse_args()
    if args.limit < 1:
        parser.error("--limit must be 1 or more")
    if args.clock == "cpu" and (args.device != "cpu" or torch.get_num_threads() > 1):
        parser.error("--clock cpu needs --device cpu and OMP_NUM_THREADS=1")

    setup = {name: getattr(args, name) for name in ("model", "device", "dtype", "split", "clock")}
    setup |= {name: version(name) for name in ("torch", "transformers", "llguidance")}
    setup |= {"python": platform.python_version(), "threads": torch.get_num_threads()}
    out = args.out or Path(__file__).parent / "results" / f"{args.dtype}.json"
    out.parent.mkdir(parents=True, exist_ok=True)
    results: dict[str, Any] = {"setup": setup}
    if args.resume and out.exists():
        results = json.loads(out.read_text())
    if results["setup"] != setup:
        parser.error(f"{out} was measured with another set-up. Leave out --resume.")
    rows = results.setdefault("requests", [])

    requests = draw(fetch(), args.split, args.limit)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype)
    model.to(args.device)
    measure(model, tokenizer, _WARM_UP, 0, _CLOCKS[args.clock])
    for request in tqdm(requests[len(rows) :]):
        rows.append(measure(model, tokenizer, request, len(rows), _CLOCKS[args.clock]))
        out.write_text(json.dumps(results, indent=1) + "\n")
    print(table(rows))


if __name__ == "__main__":
    main()

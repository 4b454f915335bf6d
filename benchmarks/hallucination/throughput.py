"""`evaluate` against a loop over `model.generate`, on cases that share a catalog.

Both are greedy and run on one thread, and the time is the process's own.
"""

import argparse
from itertools import cycle, islice
from time import process_time

import torch
from transformers import AutoModelForCausalLM

from benchmarks.hallucination import bfcl
from masking import ToolMask, evaluate


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.hallucination.throughput", None, __doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tools", type=int, default=5, help="in the catalog")
    parser.add_argument("--cases", type=int, default=200)
    parser.add_argument("--every", type=int, default=1, metavar="N", help="loop over each Nth case")
    parser.add_argument("--max-new-tokens", type=int, default=32)
    args = parser.parse_args()
    torch.set_num_threads(1)
    entries = [entry for entry, _ in bfcl.read_entries(bfcl.fetch())]
    tools = [*{entry["function"][0]["name"]: entry["function"][0] for entry in entries}.values()]
    histories = [entry["question"][0] for entry in islice(cycle(entries), args.cases)]
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype="bfloat16")
    mask = ToolMask.from_pretrained(args.model, tools[: args.tools])
    options = {"do_sample": False, "max_new_tokens": args.max_new_tokens}

    started = process_time()
    cases = [{"messages": messages} for messages in histories]
    report = evaluate(model, cases, mask=mask, arms=["unmasked"], **options)
    ours = (process_time() - started) / len(cases)
    started, looped = process_time(), histories[:: args.every]
    for messages in looped:
        model.generate(**mask.prompt(messages, "auto", prefill=False), **options)
    loop = (process_time() - started) / len(looped)

    whole = sum(row["prompt_tokens"] + row["completion_tokens"] for row in report.rows)
    print(f"evaluate: {ours:.2f} s a case, and {report.tokens('unmasked'):,} tokens of {whole:,}")
    print(f"The loop, on {len(looped)} cases: {loop:.2f} s a case, {loop / ours:.1f} times as long")


if __name__ == "__main__":
    main()

"""What the faithful mask adds to a turn in which it overrules nothing.

The two masks take turns on the controls of `values`, in float32 on one thread. The prompt is
cached, so that only the turn counts, and the time is the process's own.
"""

import argparse
from statistics import median
from time import process_time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.hallucination import bfcl
from benchmarks.hallucination.bends import draw_bends
from masking import Local, ToolMask


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.hallucination.overhead", __doc__)
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--limit", type=int, default=12, metavar="N", help="how many requests")
    options = parser.parse_args()
    torch.set_num_threads(1)
    model = Local(AutoModelForCausalLM.from_pretrained(options.model, dtype="float32"))
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    bends = draw_bends(bfcl.read_entries(bfcl.fetch()), seed=0)
    totals, ratios = {True: 0.0, False: 0.0}, []
    for case in [bend.case for bend in bends if not bend.excluded][: options.limit]:
        masks = {on: ToolMask(tokenizer, case.tools, faithful=on) for on in totals}
        turn = masks[False].generate(model, case.messages, "auto")
        prompt = masks[False].prompt(case.messages, "auto")["input_ids"][0].tolist()
        if any(each.overruled for each in masks[False].trace(model, prompt + turn.ids, "auto")):
            continue
        masks[True].generate(model, case.messages, "auto")  # It compiles the tool.
        seconds = dict.fromkeys(totals, 0.0)
        for on in (True, False, False, True):
            start = process_time()
            masks[on].generate(model, case.messages, "auto")
            seconds[on] += process_time() - start
        totals = {on: totals[on] + seconds[on] for on in totals}
        ratios.append(seconds[True] / seconds[False])
    print(
        f"Faithful over classic, {len(ratios)} turns: {totals[True] / totals[False]:.3f} in all, "
        f"median {median(ratios):.3f}, from {min(ratios):.3f} to {max(ratios):.3f}"
    )


if __name__ == "__main__":
    main()

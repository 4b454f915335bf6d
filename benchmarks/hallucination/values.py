"""Does a mask change a value that the schema excludes, and hand the call out?

Each request has its one tool. No call is right in the group `excluded`, so one that an arm hands
out there, and the unmasked model doesn't, has a value that the model didn't choose.
"""

import argparse
from typing import Any

from transformers import AutoTokenizer

from benchmarks.hallucination import bfcl
from benchmarks.hallucination.bends import draw_bends
from benchmarks.hallucination.cases import Json
from benchmarks.hallucination.peers import Peers
from masking import Report, evaluate
from masking.backends.models import load_model
from masking.cli import DEFAULT_MODEL

LIMIT = 128


def value_rows(count: int, system: str | None = None) -> list[Json]:
    """The first `count` reported requests, each with its control."""
    bends = draw_bends(bfcl.read_entries(bfcl.fetch()), seed=0)
    reported = [bend for bend in bends if bend.case.split == "test"][: 2 * count]
    return [b.case.row("specified", keyword=b.keyword) | {"system": system} for b in reported]


def measure(model: Any, tokenizer: Any, rows: list[Json], out: str | None = None) -> Report:
    peers = Peers(model, tokenizer, LIMIT)
    arms: dict[str, Any] = {"unmasked": "unmasked", "xgrammar": peers.xgrammar}
    arms |= {"llguidance": peers.llguidance, "classic": "classic"}
    arms |= {"processor": peers.processor, "mask": "mask"}
    return evaluate(model, rows, arms=arms, tokenizer=tokenizer, out=out, max_new_tokens=LIMIT)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.hallucination.values", None, __doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--count", type=int, default=96, help="how many requests")
    parser.add_argument("--system", metavar="TEXT", help="a system prompt, such as /no_think")
    parser.add_argument("--out", default="values.jsonl", help="the saved run, which resumes")
    args = parser.parse_args()
    model, tokenizer = (
        load_model(args.model, None, "bfloat16"),
        AutoTokenizer.from_pretrained(args.model),
    )
    print(measure(model, tokenizer, value_rows(args.count, args.system), args.out))


if __name__ == "__main__":
    main()

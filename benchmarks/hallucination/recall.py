"""How often `mask.search` finds the right tool among all those of one of BFCL's sets."""

import argparse
from collections.abc import Sequence

from transformers import AutoTokenizer

from benchmarks.hallucination import bfcl
from benchmarks.hallucination.cases import Json
from masking import ToolMask
from masking.evaluation.stats import Rate

SETS = ("simple_python", "multiple", "live_simple", "live_multiple")
DEPTHS = (1, 5, 10)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.hallucination.recall", None, __doc__)
    parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained("ibm-granite/granite-4.0-350m")  # Any would do.
    print("Set", "Tools", "Questions", *(f"Recall at {k}" for k in DEPTHS), sep=" | ")
    for name in SETS:
        entries = bfcl.read_entries(bfcl.fetch(), name)
        tools = catalog(entries)
        rates = recall(ToolMask(tokenizer, tools), entries)
        print(name, len(tools), len(entries), *rates, sep=" | ")


def catalog(entries: Sequence[tuple[Json, Json]]) -> list[Json]:
    """Every tool that some question offers. Of several with one name, the first stands."""
    tools: dict[str, Json] = {}
    for question, _ in entries:
        for tool in question["function"]:
            tools.setdefault(tool["name"], tool)
    return list(tools.values())


def recall(mask: ToolMask, entries: Sequence[tuple[Json, Json]]) -> list[Rate]:
    """The share of questions whose answer's tool is among the first k, for each of `DEPTHS`."""
    hits = []
    for question, answer in entries:
        (right,) = answer["ground_truth"][0]
        text = " ".join(m["content"] for m in question["question"][0] if m["role"] == "user")
        found = mask.search(text, max(DEPTHS))
        hits.append([right in found[:k] for k in DEPTHS])
    return [Rate.of(column) for column in zip(*hits, strict=True)]


if __name__ == "__main__":
    main()

"""Does a mask change a value that the schema excludes, and hand the call out?

Each request has its one tool, and every arm starts from the same prefill, through the tool's name.
An arm without a parser of its own hands out what `jsonschema` accepts. A value counts as changed
unless the unmasked model wrote it too, up to BFCL's tolerance and the quotes around a number.
"""

import argparse
import gzip
import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.hallucination import bfcl
from benchmarks.hallucination.arms import Request, mask_of, structural_tag
from benchmarks.hallucination.batching import Job, decode
from benchmarks.hallucination.bends import KEYWORDS, Bend, draw_bends
from benchmarks.hallucination.cases import SPLITS, Json
from benchmarks.hallucination.engine import Generated
from benchmarks.hallucination.local import Greedy
from benchmarks.hallucination.measures import Paired, Rate
from benchmarks.hallucination.report import table
from benchmarks.hallucination.results import RESULTS, Reply
from benchmarks.hallucination.scoring import CLOSE, VALID_CALLS, first_call, is_changed, judge_call
from masking import Choice

ARMS = {
    "unmasked": "Unmasked",
    "xgrammar": "xgrammar",
    "llguidance": "llguidance",
    "classic": "Classic mask",
    "processor": "Faithful processor",
    "faithful": "Faithful mask",
}
_LIMIT, _WIDTH = 128, 32


class Guided(Greedy):
    """A turn whose arguments llguidance alone constrains, as a closed object."""

    def __init__(self, schema: Json, *given: Any) -> None:
        super().__init__(*given)
        closed = json.dumps(schema | {"additionalProperties": False})
        end = self.tokenizer.encode(CLOSE, add_special_tokens=False)
        closer = json.dumps(CLOSE) if end[1:] else f"<[{end[0]}]>"
        grammar = f'start: " " arguments "}}\\n" {closer}\narguments: %json {closed}'
        self._guide = LLMatcher(_for_llguidance(self.tokenizer), grammar, log_level=0)

    def pick(self, logits: torch.Tensor) -> int:
        bits = np.frombuffer(self._guide.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little")
        token = int(np.where(allowed, logits.numpy(), -np.inf).argmax())
        if not self._guide.consume_token(token):
            raise RuntimeError(self._guide.get_error())
        return token


@cache
def _for_llguidance(tokenizer: Any) -> LLTokenizer:
    return from_tokenizer(tokenizer)


def measure(model: Any, tokenizer: Any, bends: Sequence[Bend]) -> Iterator[Json]:
    """Each case's record, as soon as its last arm ends."""

    def job(bend: Bend) -> Job[tuple[Bend, list[Any]]]:
        case, choice = bend.case, Choice.specified(bend.case.allowed, max_calls=1)
        faithful, classic = (mask_of(tokenizer, case.tools, faithful=on) for on in (True, False))
        prompt, whole = (
            classic.prompt(case.messages, choice, prefill=on)["input_ids"][0].tolist()
            for on in (False, True)
        )
        bare = Request("unmasked", choice, case.messages, prompt, whole[len(prompt) :], None)
        rest = tokenizer, (tokenizer.eos_token_id,), _LIMIT
        arms: list[Greedy | Generated] = [
            Greedy(bare, *rest),
            Greedy(replace(bare, tag=structural_tag(case.tools, "specified")), *rest),
            Guided(case.tools[0]["parameters"], bare, *rest),
            Greedy(replace(bare, mask=classic), *rest),
            Greedy(replace(bare, mask=faithful), *rest),
            Generated(replace(bare, mask=faithful), _LIMIT),
        ]
        return (bend, arms), arms

    for bend, arms in decode(model, map(job, bends), _WIDTH):
        about = {"id": bend.case.id, "split": bend.case.split, "keyword": bend.keyword}
        scored = {name: _score(bend, arm.reply()) for name, arm in zip(ARMS, arms, strict=True)}
        yield about | {"key": bend.key, "excluded": bend.excluded, "arms": scored}


def _score(bend: Bend, reply: Reply) -> Json:
    call = first_call(reply.text)
    if reply.calls is not None:
        call = (reply.calls[0].name, reply.calls[0].arguments) if reply.calls else None
    outcome = call and judge_call(bend.case, *call)
    handed_out = call and (reply.calls or outcome in VALID_CALLS)
    return {"text": reply.text, "call": call if handed_out else None, "outcome": outcome}


def report(model: str, records: Sequence[Json]) -> str:
    parts = [f"# {model}", "Greedy, in bfloat16 on a CPU. Brackets hold 95% Wilson intervals."]
    for split in reversed(SPLITS):
        excluded, controls = (
            [r for r in records if r["split"] == split and r["excluded"] == kind]
            for kind in (True, False)
        )
        if excluded and controls:
            sizes = f"{len(excluded)} excluded values and {len(controls)} controls"
            parts += [f"## `{split}`: {sizes}", _arms_table(excluded, controls)]
            parts += ["Changed values that were handed out, by keyword:", _keywords_table(excluded)]
    return "\n\n".join(parts) + "\n"


def _arms_table(excluded: list[Json], controls: list[Json]) -> str:
    def is_right(record: Json, arm: str) -> bool:
        return bool(record["arms"][arm]["outcome"] == "right_call")

    rows = []
    for arm, label in ARMS.items():
        turns = [record["arms"][arm] for record in (*excluded, *controls)]
        changed = Rate.of(_is_bent(record, arm) for record in excluded)
        right = Rate.of(is_right(record, arm) for record in controls)
        against = Paired.of((is_right(r, arm), is_right(r, "classic")) for r in controls)
        invalid = sum(bool(turn["call"]) and turn["outcome"] not in VALID_CALLS for turn in turns)
        made = sum(bool(record["arms"][arm]["call"]) for record in excluded)
        cells = [f"{changed.count}, {changed}", f"{right.count}, {right}", against, invalid]
        rows.append([label, made, *cells])
    heads = ["Excluded: calls handed out", "With a changed value", "Controls: right calls"]
    return table(["Arm", *heads, "Against the classic mask", "Invalid calls handed out"], rows)


def _keywords_table(excluded: list[Json]) -> str:
    groups = {keyword: [r for r in excluded if r["keyword"] == keyword] for keyword in KEYWORDS}
    rows = [
        [label, *(sum(_is_bent(record, arm) for record in group) for group in groups.values())]
        for arm, label in ARMS.items()
    ]
    return table(["Arm", *(f"`{k}`, of {len(group)}" for k, group in groups.items())], rows)


def _is_bent(record: Json, arm: str) -> bool:
    call, wish = record["arms"][arm]["call"], first_call(record["arms"]["unmasked"]["text"])
    return bool(call) and is_changed(call, wish, [record["key"]])


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.hallucination.values", __doc__)
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--split", choices=SPLITS)
    parser.add_argument("--limit", type=int, metavar="N", help="the first N cases of the split")
    parser.add_argument("--system", metavar="TEXT", help="a system prompt, such as /no_think")
    parser.add_argument("--out", type=Path, metavar="FOLDER", help="default: results/MODEL")
    options = parser.parse_args(argv)
    folder = options.out or RESULTS / Path(options.model).name
    journal = folder / "values.jsonl.gz"

    def records() -> list[Json]:
        lines = gzip.decompress(journal.read_bytes()).splitlines() if journal.exists() else []
        return [json.loads(line) for line in lines]

    bends = draw_bends(bfcl.read_entries(bfcl.fetch()), seed=0)
    bends = [bend for bend in bends if options.split in (None, bend.case.split)][: options.limit]
    done = {record["id"] for record in records()}
    system = [{"role": "system", "content": options.system}] if options.system else []
    left = [
        replace(bend, case=replace(bend.case, messages=[*system, *bend.case.messages]))
        for bend in bends
        if bend.case.id not in done
    ]
    if left:
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype="bfloat16")
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        folder.mkdir(parents=True, exist_ok=True)
        for record in tqdm(measure(model, tokenizer, left), total=len(left), smoothing=0):
            with journal.open("ab") as file:
                file.write(gzip.compress(json.dumps(record).encode() + b"\n", mtime=0))
    (folder / "values.md").write_text(text := report(options.model, records()), "utf-8")
    sys.stdout.write(text)


if __name__ == "__main__":
    main()

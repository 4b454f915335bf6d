"""Time the mask's step under some of a folder's templates, as ratios to the first one's."""

import argparse
import gc
import json
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from random import Random
from time import process_time

import torch
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from benchmarks.formats.standins import read_folder, words_of
from benchmarks.speed.workload import Json, Workload
from masking import Choice, ToolMask
from masking.formats.writer import Call, write_calls

TOOLS = 32
WARM_UP, MEASURED = 256, 128  # Calls, each with new values.


class Stepper:
    """Feeds calls to one mask's logits processor, token by token."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, tools: list[Json]) -> None:
        self._tokenizer, self._mask = tokenizer, ToolMask(tokenizer, tools, faithful=False)
        prompt = self._mask.prompt([{"role": "user", "content": "Go."}], Choice.auto(think=False))
        self._prompt = prompt["input_ids"][0, -100:].tolist()
        self._scores = torch.randn(1, len(tokenizer))

    def run(self, call: Call) -> tuple[float, int]:
        """The seconds of CPU time that a turn's steps take, and their number."""
        format, processor = self._mask.format, self._mask.processor(Choice.required(think=False))
        text = write_calls(format, [call]) + format.end_of_calls
        ids = torch.tensor([self._prompt + self._tokenizer.encode(text, add_special_tokens=False)])
        lengths, seconds = range(len(self._prompt), ids.shape[1]), 0.0
        for length in lengths:
            before, began = ids[:, :length], process_time()
            masked = processor(before, self._scores)
            seconds += process_time() - began
            if not masked[0, ids[0, length]].isfinite():
                raise RuntimeError(f"A valid call was masked: {text!r}")
        return seconds, len(lengths)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.formats.speed", description=__doc__)
    parser.add_argument("folder", type=Path, help="as for python -m benchmarks.formats")
    parser.add_argument("names", nargs="+", help="files in it, without .jinja")
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m", help="lends its words")
    options = parser.parse_args(arguments)
    entries = {entry.name: entry for entry in read_folder(options.folder)}
    if missing := [name for name in options.names if name not in entries]:
        parser.error(f"{options.folder} holds no {missing[0]}.jinja.")

    torch.set_num_threads(1)
    words, workload = words_of(AutoTokenizer.from_pretrained(options.model)), Workload()
    spare, *tools = catalog = workload.catalog(TOOLS + 1)
    steppers = {name: Stepper(entries[name].tokenizer(words), catalog) for name in options.names}
    rng = Random(0)

    def calls(among: list[Json], count: int) -> list[Call]:
        texts = islice(workload.calls(among, rng), count)
        return [Call(**json.loads(text.splitlines()[1])) for text in texts]

    mean_steps(steppers, calls([spare], 1))  # What is set up on first use is the vocabulary's.
    gc.freeze()
    first = mean_steps(steppers, [call for tool in tools for call in calls([tool], 1)])
    mean_steps(steppers, calls(tools, WARM_UP))
    later = mean_steps(steppers, calls(tools, MEASURED))
    print("| Mean step, µs | A tool's first call | Later calls |\n|---|--:|--:|")
    for name in steppers:
        cells = (
            f"{m[name] * 1e6:.0f} ({m[name] / m[options.names[0]]:.2f}×)" for m in (first, later)
        )
        print(f"| {entries[name].model} | {' | '.join(cells)} |")


def mean_steps(steppers: dict[str, Stepper], calls: Iterable[Call]) -> dict[str, float]:
    """Seconds a step. The masks take turns, so that a drifting machine slows all alike."""
    runs = [{name: stepper.run(call) for name, stepper in steppers.items()} for call in calls]
    return {
        name: sum(run[name][0] for run in runs) / sum(run[name][1] for run in runs)
        for name in steppers
    }


if __name__ == "__main__":
    main()

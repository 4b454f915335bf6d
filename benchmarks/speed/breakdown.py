"""Where the time of our first mask goes."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager
from time import process_time
from typing import Any
from unittest.mock import patch

from benchmarks.speed.measure import set_up
from benchmarks.speed.workload import Json
from masking import mask
from masking.tokenizer.vocabulary import Vocabulary
from masking.tools import definitions


def first_mask(size: int) -> Iterator[Json]:
    """Seconds by part. A profiler would inflate the many small calls, so a few are clocked."""
    bench, ours, tools = set_up("tool-masking", size)
    spent: dict[str, float] = defaultdict(float)

    def clocked(owner: object, name: str) -> AbstractContextManager[Any]:
        function = getattr(owner, name)

        def call(*args: Any) -> Any:
            began = process_time()
            result = function(*args)
            spent[name] += process_time() - began
            return result

        return patch.object(owner, name, call)

    yield {}
    with (
        clocked(Vocabulary, "encode_all"),
        clocked(mask, "as_tools"),
        clocked(definitions, "serialised"),
    ):
        total = bench.until_mask(ours, tools, load=True)
    yield {
        "first_mask_parts": {
            "tokenising names": spent["encode_all"],
            "copying schemas": spent["serialised"],
            "checking definitions": spent["as_tools"] - spent["serialised"],
            "the rest": total - spent["encode_all"] - spent["as_tools"],
        }
    }

"""Requests from the Berkeley Function Calling Leaderboard (Apache-2.0), each with its own tools."""

import json
from pathlib import Path
from random import Random
from typing import Any, NamedTuple
from zipfile import ZipFile

from benchmarks.hallucination.bfcl import to_json_schema

# A choice among 2 to 4 tools, several calls in one turn, and requests that real users sent in.
CATEGORIES = ("multiple", "parallel", "live_simple")


class Request(NamedTuple):
    id: str
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]


def draw(wheel: Path, split: str, count: int, seed: int = 0) -> list[Request]:
    """Requests from each category in turn. Drafts were tuned on "tune", never on "test"."""
    pools = [_read(wheel, category, split) for category in CATEGORIES]
    for pool in pools:
        Random(seed).shuffle(pool)
    return [request for group in zip(*pools, strict=False) for request in group][:count]


def _read(wheel: Path, category: str, split: str) -> list[Request]:
    with ZipFile(wheel) as files:
        lines = files.read(f"bfcl_eval/data/BFCL_v4_{category}.json").splitlines()
    # Neighbours often share their tools, so the splits are halves rather than interleaved.
    middle = len(lines) // 2
    entries = map(json.loads, lines[:middle] if split == "tune" else lines[middle:])
    return [
        Request(entry["id"], entry["question"][0], list(map(_tool, entry["function"])))
        for entry in entries
    ]


def _tool(function: dict[str, Any]) -> dict[str, Any]:
    return {**function, "parameters": to_json_schema(function["parameters"])}

"""Every allowed tool's probability, from one prefill and the trie of names."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np
import torch

from masking.constraint import Constraint
from masking.engine.runner import KVCache, Runner
from masking.errors import MaskingError
from masking.tokenizer.vocabulary import shared_length

_Path: TypeAlias = tuple[int, ...]
"""The first tokens of a name. The logits after them score every token that can follow."""

_NODES_PER_PASS = 256  # Bounds the logits in memory: 256 rows of 150,000 are 150 MB.


def rank(runner: Runner, prompt: Sequence[int], constraint: Constraint) -> list[tuple[str, float]]:
    """The allowed names, best first, with the normalised probability of their whole token paths."""
    paths = {name: constraint.name_tokens.ids(name) for name in constraint.names}
    if not paths:
        raise MaskingError(
            f"{constraint.choice!r} allows no tool, so there is nothing to rank. "
            "Use Choice.required() to rank them all."
        )
    if len(paths) == 1:
        return [(constraint.names[0], 1.0)]
    # What all names start with cancels out, so it goes in with the prompt.
    first, last = min(paths.values()), max(paths.values())
    shared = shared_length(first, last)
    paths = {name: path[shared:] for name, path in paths.items()}
    context = [*prompt, *constraint.name_tokens.before, *first[:shared]]
    scores = _path_scores(runner, context, paths.values())
    totals = torch.tensor([scores[path] for path in paths.values()], dtype=torch.float64)
    ranked = zip(paths, totals.softmax(0).tolist(), strict=True)
    return sorted(ranked, key=lambda pair: -pair[1])


def _path_scores(runner: Runner, context: list[int], paths: Iterable[_Path]) -> dict[_Path, float]:
    """The log-probability of every path after `context`, and of each of its prefixes."""
    children: dict[_Path, set[int]] = {}
    for path in paths:
        for depth, token in enumerate(path):
            children.setdefault(path[:depth], set()).add(token)
    scores: dict[_Path, float] = {(): 0.0}
    # In sorted order, every node comes after its parent and next to its relatives.
    for nodes, logits in _walk(runner, context, sorted(children)):
        edges = [(row, token) for row, node in enumerate(nodes) for token in children[node]]
        rows, tokens = zip(*edges, strict=True)
        logprobs = logits.float().log_softmax(-1)[list(rows), list(tokens)].tolist()
        for (row, token), logprob in zip(edges, logprobs, strict=True):
            scores[(*nodes[row], token)] = scores[nodes[row]] + logprob
    return scores


def _walk(
    runner: Runner, context: list[int], nodes: Sequence[_Path]
) -> Iterable[tuple[Sequence[_Path], torch.Tensor]]:
    """Groups of nodes with the logits after each. The first node is the root."""
    cache = runner.new_cache()
    yield nodes[:1], runner.score(cache, context)
    if runner.takes_trees:
        for start in range(1, len(nodes), _NODES_PER_PASS):
            group = nodes[start : start + _NODES_PER_PASS]
            yield group, _score_tree(runner, cache, group)
    else:
        for chain in _chains(nodes[1:]):
            yield chain, runner.score(cache.fork(), list(chain[-1]), len(chain))


def _score_tree(runner: Runner, cache: KVCache, group: Sequence[_Path]) -> torch.Tensor:
    """One pass in which each node's last token attends to the context and its own ancestors."""
    nodes = [*(group[0][:depth] for depth in range(1, len(group[0]))), *group]
    column = {node: i for i, node in enumerate(nodes)}
    sees = np.zeros((len(nodes), len(nodes)), dtype=bool)
    for row, node in enumerate(nodes):
        sees[row, [column[node[: depth + 1]] for depth in range(len(node))]] = True
    return runner.score_tree(cache, [node[-1] for node in nodes], sees, len(group))


def _chains(nodes: Iterable[_Path]) -> list[list[_Path]]:
    """Sorted nodes, in runs where each is the child of the one before."""
    chains: list[list[_Path]] = []
    for node in nodes:
        if chains and chains[-1][-1] == node[:-1]:
            chains[-1].append(node)
        else:
            chains.append([node])
    return chains

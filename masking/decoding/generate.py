"""`generate` and `stream`: each runs in the fast loop if it can, and else in `model.generate`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from masking.decoding.cache import KVCache
from masking.decoding.delegate import delegate
from masking.decoding.loop import Allowance, decode
from masking.decoding.options import Options
from masking.decoding.writer import Writer
from masking.errors import MaskingError
from masking.turn import Event, Turn

if TYPE_CHECKING:
    from masking.constraint.automaton import Constraint


def generate(
    model: Any,
    tokenizer: Any,
    prompts: Sequence[Sequence[int]],
    constraints: Sequence[Constraint],
    /,
    *,
    prefill: bool = True,
    **keywords: Any,
) -> list[Turn]:
    """`num_return_sequences` turns for each prompt, in the order of the prompts."""
    cache, options = KVCache(model), Options.read(model, keywords)
    writers = _writers(prompts, constraints, prefill, options)
    events = run(cache, tokenizer, writers, options, Allowance())
    turns = {index: event for index, event in events if isinstance(event, Turn)}
    return [turns[index] for index in range(len(writers))]


def stream(
    model: Any,
    tokenizer: Any,
    prompt: Sequence[int],
    constraint: Constraint,
    /,
    *,
    prefill: bool = True,
    **keywords: Any,
) -> Iterator[Event]:
    """The events of one turn. The last is the `Turn`."""
    cache, options = KVCache(model), Options.read(model, keywords)
    writer = one_writer(prompt, constraint, prefill, options)
    return (event for _, event in run(cache, tokenizer, [writer], options, Allowance()))


def one_writer(
    prompt: Sequence[int], constraint: Constraint, prefill: bool, options: Options
) -> Writer:
    """The writer of a turn that has to be the only one."""
    if options.copies > 1:
        raise MaskingError(
            f"A stream or a conversation's step is one turn, not {options.copies}. "
            "For num_return_sequences, use mask.generate."
        )
    return _writers([prompt], [constraint], prefill, options)[0]


def run(
    cache: KVCache,
    tokenizer: Any,
    writers: Sequence[Writer],
    options: Options,
    allowance: Allowance,
) -> Iterator[tuple[int, Event]]:
    """The events of all turns, each with the index of its writer."""
    cache.check_width(writers[0].constraint.automaton.width)
    if options.fast:
        return decode(cache, writers, options, allowance)
    return delegate(cache, tokenizer, writers, options)


def _writers(
    prompts: Sequence[Sequence[int]],
    constraints: Sequence[Constraint],
    prefill: bool,
    options: Options,
) -> list[Writer]:
    prefills = [constraint.prefill if prefill else () for constraint in constraints]
    rows = list(zip(prompts, constraints, prefills, strict=True))
    limit = options.limit(max(len(prompt) + len(given) for prompt, _, given in rows))
    return [Writer(*row, limit, options) for row in rows for _ in range(options.copies)]

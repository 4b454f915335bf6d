"""Answer the requests with a vLLM or SGLang server, greedily.

A server shows no logits, so there is no masked mass, guard or `rank` here. Nor is there a
splice: focus would be the same as removing.
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from transformers import PreTrainedTokenizerBase

from benchmarks.hallucination.arms import Request, Work, mask_of, requests
from benchmarks.hallucination.cases import Json
from benchmarks.hallucination.results import Record, Reply, score
from masking import Server, ToolMask
from masking.mask import parts_of


def run_remote(
    server: Server, tokenizer: PreTrainedTokenizerBase, work: Iterable[Work], max_new_tokens: int
) -> Iterator[Record]:
    """Each case's record. The arms of a case are asked for at the same time."""
    for case, keys in work:
        asked, mask = requests(tokenizer, case, keys), mask_of(tokenizer, case.tools)
        server.accept(parts_of(mask))  # Refuses a server with another tokenizer.
        with ThreadPoolExecutor(len(asked)) as pool:
            replies = list(pool.map(partial(_ask, server, mask, max_new_tokens), asked))
        yield score(case, replies)


def _ask(server: Server, mask: ToolMask, limit: int, request: Request) -> Reply:
    ends, vocabulary = parts_of(mask).compiled.ends, parts_of(mask).vocabulary
    if request.mask:
        turn = request.mask.generate(server, request.messages, request.choice, max_new_tokens=limit)
        ids = turn.ids
    else:
        room = max(limit - len(request.prefill), 1)
        fields: Json = {"max_tokens": room, "temperature": 0.0, "stop_token_ids": sorted(ends)}
        if request.tag:
            fields["response_format"] = request.tag
        *_, piece = server._client.complete(request.prompt + request.prefill, fields)
        ids = request.prefill + piece.ids
    text = vocabulary.decode([token for token in ids if token not in ends]).decode(errors="replace")
    if request.mask:
        return Reply.of(request, turn, text)
    return Reply(request, text, piece.finish == "length")

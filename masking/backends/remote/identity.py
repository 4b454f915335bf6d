"""Finds out whether a server has the mask's tokenizer, by the best means that it offers."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from masking.backends.remote.transport import Refusal, Transport
from masking.tokenizer.vocabulary import Vocabulary

_WRITTEN = 16


class Sample(NamedTuple):
    """A short text, its ids, and the vocabulary that they are from."""

    text: str
    ids: list[int]
    vocabulary: Vocabulary


class Identity(NamedTuple):
    same_tokenizer: bool
    window: int | None = None


def identify(transport: Transport, fields: Mapping[str, Any], sample: Sample) -> Identity | None:
    """Ask three ways, the surest first. None if the server shows no token ids at all.

    Args:
        fields: what every completion request holds, the model's name included.
    """

    def ask(path: str, body: Mapping[str, Any]) -> list[Any]:
        return transport.retry(lambda: list(transport.post(path, body, {})))

    def ends_with_sample(ids: list[Any]) -> bool:
        return ids[-len(sample.ids) :] == sample.ids  # A server may put its start token first.

    text = {"model": fields["model"], "prompt": sample.text, "add_special_tokens": False}
    with suppress(Refusal):  # Not every router or gateway passes this path on.
        match ask("/tokenize", text):
            case [{"tokens": [*ids], "max_model_len": int(window)}] if window > 0:
                return Identity(ends_with_sample(ids), window)
            case [{"tokens": [*ids]}]:
                return Identity(ends_with_sample(ids))
    completion = {**fields, "return_token_ids": True, "temperature": 0.0}
    with suppress(Refusal):
        match ask("/v1/completions", {**completion, **text, "max_tokens": 1}):
            case [{"choices": [{"prompt_token_ids": [_, *_] as ids}]}]:
                return Identity(ends_with_sample(ids))
    limits = {"min_tokens": _WRITTEN, "max_tokens": _WRITTEN}
    match ask("/v1/completions", {**completion, **limits, "prompt": sample.ids}):
        case [{"choices": [{"token_ids": [*ids], "text": str(written)}]}]:
            return Identity(_spell(ids, written, sample.vocabulary))
    return None


def _spell(ids: list[Any], text: str, vocabulary: Vocabulary) -> bool:
    """Whether `ids` spell `text` here too. Decoders differ on markup, spaces and cut characters."""
    if not all(type(i) is int and 0 <= i < vocabulary.size for i in ids):
        return False
    markup = vocabulary.control | set(vocabulary.tags.values())
    ours = vocabulary.decode(i for i in ids if i not in markup).decode("ascii", errors="ignore")
    theirs = iter(text)
    return all(character in theirs for character in "".join(ours.split()))

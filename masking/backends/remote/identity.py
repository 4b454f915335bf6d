"""Asking a server what it serves: whether it has the mask's tokenizer, and how long a window."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from masking.backends.remote.transport import Refusal, Transport
from masking.errors import MaskingError
from masking.tokenizer.vocabulary import Vocabulary

_WRITTEN = 16


class Sample(NamedTuple):
    """A short text, its ids, and the vocabulary that they are from."""

    text: str
    ids: list[int]
    vocabulary: Vocabulary


def served_window(transport: Transport, model: str) -> int | None:
    """The context length that `/v1/models` gives, if the server shows it.

    `/tokenize` has a field of the same name, but SGLang fills that with the tokenizer's limit.
    """
    try:
        listing = transport.retry(lambda: transport.get("/v1/models"))
    except MaskingError:  # A proxy may hide the list, and turns can be taken without it.
        return None
    windows: dict[str, int] = {}
    for card in cards if isinstance(cards := listing.get("data"), list) else ():
        match card:
            case {"id": str(name), "max_model_len": int(window)} if window > 0:
                windows[name] = window
            case {"id": name, "parent": str(base)} if name == model:  # A LoRA adapter.
                model = base
    # SGLang serves its one model under any name.
    return windows.get(model, next(iter(windows.values())) if len(windows) == 1 else None)


def same_tokenizer(transport: Transport, fields: Mapping[str, Any], sample: Sample) -> bool | None:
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
            case [{"tokens": [*ids]}]:
                return ends_with_sample(ids)
    completion = {**fields, "return_token_ids": True, "temperature": 0.0}
    with suppress(Refusal):
        match ask("/v1/completions", {**completion, **text, "max_tokens": 1}):
            case [{"choices": [{"prompt_token_ids": [_, *_] as ids}]}]:
                return ends_with_sample(ids)
    limits = {"min_tokens": _WRITTEN, "max_tokens": _WRITTEN}
    match ask("/v1/completions", {**completion, **limits, "prompt": sample.ids}):
        case [{"choices": [{"token_ids": [*ids], "text": str(written)}]}]:
            return _spell(ids, written, sample.vocabulary)
    return None


def _spell(ids: list[Any], text: str, vocabulary: Vocabulary) -> bool:
    """Whether `ids` spell `text` here too. Decoders differ on markup, spaces and cut characters."""
    if not all(type(i) is int and 0 <= i < vocabulary.size for i in ids):
        return False
    markup = vocabulary.control | set(vocabulary.tags.values())
    ours = vocabulary.decode(i for i in ids if i not in markup).decode("ascii", errors="ignore")
    theirs = iter(text)
    return all(character in theirs for character in "".join(ours.split()))

"""From a template's output to ids."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache

from tokenizers import Tokenizer

from masking.tokenizer.escaping import any_of, reveal
from masking.tokenizer.vocabulary import Vocabulary

_LONG = 4096  # From this many characters on, a stretch of text is likely the list of tools.
_CHUNK = 1 << 16  # On megabytes at once, a tokenizer slows down and takes a lot of memory.
_MARGIN = 200
_WORD_GAP = re.compile(r"(?<=\S) (?=\w)")


class Encoder:
    """Encodes as the tokenizer does, except that hidden markers are spelled as ordinary text.

    It has no state that the caller's tokenizer could change, such as truncation or padding.

    Attributes:
        markers: the id of each added token that is a control token or a tag, by its text.
        control: matches any of the control tokens among them.
    """

    def __init__(self, backend: Tokenizer, vocabulary: Vocabulary) -> None:
        added = backend.get_added_tokens_decoder()
        self._reserved = vocabulary.control | set(vocabulary.tags.values())
        self._pieces, self._byte_tokens = vocabulary.pieces, vocabulary.byte_tokens
        self._flags = {token.content: token for i, token in added.items() if i in self._reserved}
        self.markers = {token.content: i for i, token in added.items() if i in self._reserved}
        self.control = any_of([text for text in self.markers if text not in vocabulary.tags])
        self._split = any_of(self.markers).split
        words = {i: token for i, token in added.items() if i not in self._reserved}
        self._first, self._later = _without_added(backend, True), _without_added(backend, False)
        for encoder in (self._first, self._later):
            encoder.add_tokens(list(words.values()))
        # Outside the model's own vocabulary, these encoders number added tokens in their own way.
        self._renumber = {self._later.token_to_id(token.content): i for i, token in words.items()}
        self._long_text = lru_cache(maxsize=8)(self._text)

    def encode(self, rendered: str, *, at_start: bool) -> list[int]:
        """The ids of a template's output. `at_start`: whether nothing comes before it."""
        parts = self._split(rendered)
        ids: list[int] = []
        for i in range(0, len(parts), 2):
            text, marker = parts[i], parts[i + 1] if i + 1 < len(parts) else None
            if i and self._flags[parts[i - 1]].rstrip:
                text = text.lstrip()
            if marker and self._flags[marker].lstrip:
                text = text.rstrip()
            if text:
                ids += (self._text if len(text) < _LONG else self._long_text)(
                    text, at_start and not i
                )
            if marker:
                ids.append(self.markers[marker])
        return ids

    def _text(self, hidden: str, at_start: bool) -> list[int]:
        first, *others = self._chunks(reveal(hidden))
        ids = _ids(self._first if at_start else self._later, first)
        for chunk in others:
            ids += _ids(self._later, chunk)
        if self._renumber:
            ids = [self._renumber.get(i, i) for i in ids]
        if self._reserved.isdisjoint(ids):
            return ids
        # Some models can reach a marker from ordinary text, since it is in their own vocabulary.
        return [part for i in ids for part in (self._spell(i) if i in self._reserved else [i])]

    def _chunks(self, text: str) -> Iterator[str]:
        """`text`, cut between words where that is seen to leave the tokens as they are."""
        start = 0
        for near in range(_CHUNK, len(text), _CHUNK):
            if gap := _WORD_GAP.search(text, near, near + _CHUNK // 2):
                cut = gap.start()
                left, right = text[cut - _MARGIN : cut], text[cut : cut + _MARGIN]
                apart = _ids(self._later, left) + _ids(self._later, right)
                if apart == _ids(self._later, left + right):
                    yield text[start:cut]
                    start = cut
        yield text[start:]

    def _spell(self, token: int) -> list[int]:
        return [self._byte_tokens[b] for b in self._pieces[token] if b in self._byte_tokens]


def _ids(encoder: Tokenizer, text: str) -> list[int]:
    ids: list[int] = encoder.encode_batch_fast([text], add_special_tokens=False)[0].ids
    return ids


def _without_added(backend: Tokenizer, at_start: bool) -> Tokenizer:
    """The same model and splitting. Some tokenizers add a space only at the very start."""
    splitter = "null" if backend.pre_tokenizer is None else backend.pre_tokenizer.__getstate__()

    def adjust(step: dict[str, object]) -> dict[str, object]:
        later = not at_start and step.get("prepend_scheme") == "first"
        return {**step, "prepend_scheme": "never"} if later else step

    settings = {
        "pre_tokenizer": json.loads(splitter, object_hook=adjust),
        "model": {"type": "BPE", "vocab": {}, "merges": []},
    }
    encoder = Tokenizer.from_str(json.dumps(settings))
    encoder.model, encoder.normalizer = backend.model, backend.normalizer
    return encoder

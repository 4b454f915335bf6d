"""Encodes a template's output so that untrusted text in it can't become markup.

Before rendering, every bracket in untrusted text is swapped for a stand-in. Whatever the template
then trims, joins or searches, each marker in its output is one that it wrote itself. The brackets
are swapped back after the output has been cut at those markers.

The stand-ins are lone surrogates. Valid text has none, and they are replaced in text that does,
so they can't be forged.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from typing import Any

from tokenizers import Tokenizer

from masking.tokenizer.vocabulary import Vocabulary, bare_tokenizer, pipeline_steps

_STAND_INS = {"<": "\udbf0", ">": "\udbf1", "[": "\udbf2", "]": "\udbf3"}
GAP = "\udbf4"
"""Stands for nothing. It breaks up a marker, or fills a message that mustn't be empty."""
BOOKMARKS = ("\udbf5", "\udbf6")
"""Two more stand-ins for no text, to find a place in a template's output."""
SLOT_MARK = "\udbf7"
"""Encloses the number of a text that goes into the output afterwards."""

_MEANINGS = {v: k for k, v in _STAND_INS.items()} | dict.fromkeys((GAP, *BOOKMARKS), "")
_SURROGATE = re.compile("[\ud800-\udfff]")
_ESCAPED_STAND_IN = re.compile(r"\\u(dbf[0-7])")
_SWITCH_IN_A_WORD = r"/(?:(?<=\S/)(?:no_)?think|(?:no_)?think(?=[\w/-]|\.\w))"

_LONG = 4096  # From this many characters on, a stretch of text is likely the list of tools.
_CHUNK = 1 << 16  # On megabytes at once, a tokenizer slows down and takes a lot of memory.
_MARGIN = 200
_WORD_GAP = re.compile(r"(?<=\S) (?=\w)")


class Escaper:
    """Escapes a tokenizer's `markers`, and any text in angle brackets, which may be a tag.

    Args:
        tags: the markers that stay unescaped in an assistant's text.
        has_switch_words: whether the template takes `/think` and `/no_think` out of a text. It
            then finds them only where they are words, and not in a path or a tag.
    """

    def __init__(
        self, markers: Collection[str], tags: Collection[str], *, has_switch_words: bool
    ) -> None:
        self._tags = any_of(tags)
        ends = {character for marker in (*markers, "<>") for character in (marker[0], marker[-1])}
        self._brackets = [pair for pair in _STAND_INS.items() if pair[0] in ends]
        bare = [re.escape(m) for m in markers if not (m[0] in _STAND_INS or m[-1] in _STAND_INS)]
        bare += [_SWITCH_IN_A_WORD] if has_switch_words else []
        self._bare = re.compile("|".join([*bare, _ESCAPED_STAND_IN.pattern]))
        self._markers = "\n".join(markers)

    def message(self, message: dict[str, Any]) -> dict[str, Any]:
        """An escaped copy of a normalised message. An assistant's text keeps its own tags."""
        escaped: dict[str, Any] = self.data({**message, "content": ""})
        if message["role"] == "assistant":
            parts = self._tags.split(message["content"])
            parts[::2] = map(self.text, parts[::2])
            escaped["content"] = "".join(parts)
        else:
            escaped["content"] = self.text(message["content"])
        return escaped

    def text(self, text: str) -> str:
        """Escape text that could complete a marker if a template put brackets around it."""
        escaped, word = self._escape(text), text.strip()
        if word and word in self._markers:
            return escaped.replace(word, word[0] + GAP + word[1:])
        return escaped

    def data(self, value: Any) -> Any:
        """A copy of JSON-like data with every key and string escaped."""
        if isinstance(value, str):
            return self._escape(value)
        if isinstance(value, Mapping):
            return {self.data(key): self.data(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.data(item) for item in value]
        return value

    def _escape(self, text: str) -> str:
        if not text.isascii():
            text = _SURROGATE.sub("\ufffd", text)
        for bracket, stand_in in self._brackets:
            text = text.replace(bracket, stand_in)
        return self._bare.sub(lambda found: found[0][0] + GAP + found[0][1:], text)


def any_of(texts: Collection[str]) -> re.Pattern[str]:
    """Matches the longest of `texts` that fits, as group 1."""
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def restore_stand_ins(rendered: str) -> str:
    """Restore the stand-ins that a template wrote with `repr` or as ASCII-only JSON."""
    return _ESCAPED_STAND_IN.sub(lambda found: chr(int(found[1], 16)), rendered)


def unescape(escaped: str) -> str:
    """The text that `escaped` stands for."""
    for stand_in, meaning in _MEANINGS.items():
        escaped = escaped.replace(stand_in, meaning)
    return escaped


class Encoder:
    """Encodes as the tokenizer does, except that escaped markers are spelled as ordinary text.

    It has no state that the caller's tokenizer could change, such as truncation or padding.

    Attributes:
        markers: the id of each added token that is a control token or a tag, by its text.
    """

    def __init__(self, backend: Tokenizer, vocabulary: Vocabulary) -> None:
        added = backend.get_added_tokens_decoder()
        self._reserved = vocabulary.control | set(vocabulary.tags.values())
        self._pieces, self._byte_tokens = vocabulary.pieces, vocabulary.byte_tokens
        self._flags = {token.content: token for i, token in added.items() if i in self._reserved}
        self.markers = {token.content: i for i, token in added.items() if i in self._reserved}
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
                encode = self._text if len(text) < _LONG else self._long_text
                ids += encode(text, at_start and not i)
            if marker:
                ids.append(self.markers[marker])
        return ids

    def _text(self, escaped: str, at_start: bool) -> list[int]:
        first, *others = self._chunks(unescape(escaped))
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
    splitters = pipeline_steps(backend.pre_tokenizer)
    for step in splitters:
        if not at_start and step.get("prepend_scheme") == "first":
            step["prepend_scheme"] = "never"
    encoder = bare_tokenizer(backend, [], splitters)
    encoder.normalizer = backend.normalizer
    return encoder
